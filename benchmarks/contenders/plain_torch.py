"""What users write without a framework: ImageFolder with PIL transforms, and a bare training loop."""

from collections.abc import Callable
from typing import Any

import timm
import torch
from PIL import Image, ImageFilter
from torch.utils.data import DataLoader, RandomSampler
from torchvision import transforms
from torchvision.datasets import ImageFolder

from benchmarks.contenders.timing import time_loading
from benchmarks.workload import INPUT_SIZE, Workload, end_round


def image_folder(workload: Workload, transform: Callable[[Image.Image], Any]) -> DataLoader[Any]:
    """One worker a core, and one epoch so long that no worker restarts. On one core, a worker would gain nothing."""
    images = ImageFolder(workload.data, transform)
    return DataLoader(
        images,
        workload.batch_size,
        sampler=RandomSampler(images, num_samples=1000 * workload.batch_size),
        num_workers=0 if workload.on_one_core else workload.cores,
        pin_memory=workload.accelerator == "cuda",
    )


def _blur(image: Image.Image) -> Image.Image:
    return image.filter(ImageFilter.GaussianBlur(float(torch.empty(1).uniform_(0.1, 2))))


_MOCO_V2_VIEW = transforms.Compose(
    [
        transforms.RandomResizedCrop(INPUT_SIZE, scale=(0.2, 1)),
        transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.4, 0.1)], p=0.8),
        transforms.RandomGrayscale(p=0.2),
        transforms.RandomApply([_blur], p=0.5),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
    ]
)


def _two_views(image: Image.Image) -> list[torch.Tensor]:
    return [_MOCO_V2_VIEW(image) for _ in range(2)]


def loading(workload: Workload) -> None:
    loader = image_folder(workload, _two_views)
    on_device = ([view.to(workload.accelerator, non_blocking=True) for view in views] for views, _ in loader)
    time_loading(on_device, workload)


def finetuning(workload: Workload) -> None:
    """timm's network with chestlab's layout, precision and optimizer, on one batch that is already on the device."""
    device, size = workload.accelerator, workload.image_size
    torch.backends.cudnn.benchmark = True
    network = timm.create_model("resnet50", num_classes=2)
    network.to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(network.parameters(), 1e-4, fused=True)
    scaler = torch.amp.GradScaler(device, enabled=workload.precision == "16-mixed")
    half = {"bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}.get(workload.precision)
    images = torch.rand(workload.batch_size, 3, size, size, device=device).to(memory_format=torch.channels_last)
    labels = torch.arange(workload.batch_size, device=device) % 2

    def seconds() -> float:
        started = workload.now()
        for _ in range(workload.steps):
            optimizer.zero_grad()
            with torch.autocast(device, half, enabled=half is not None):
                loss = torch.nn.functional.cross_entropy(network(images), labels)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        return workload.now() - started

    seconds()
    while True:
        end_round({"images_per_second": workload.steps * workload.batch_size / seconds()})
