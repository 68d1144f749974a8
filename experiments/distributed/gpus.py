"""Telling a machine without GPUs from one whose GPUs the installed PyTorch cannot use."""

import os
import re
import subprocess
import warnings
from typing import NamedTuple

import torch
import torch.nn.functional as F

# PyTorch's builds for CUDA 12.6 have kernels for compute capabilities 5.0 to 9.0, and need a driver from 525 on.
_OLDER_BUILD, _NEWEST_IN_OLDER_BUILD, _USUAL_BUILD = "cu126", 9, "cu130"
_LEAST_DRIVER = {12: 525, 13: 580}  # by CUDA's major version


class Gpu(NamedTuple):
    """A GPU's name and the version of its driver."""

    name: str
    driver: str


def listed_gpus() -> list[Gpu]:
    """Return the GPUs that nvidia-smi lists, whether or not PyTorch can use them. Without nvidia-smi there are none."""
    command = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        listing = subprocess.run(command, capture_output=True, text=True, timeout=15, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    return [Gpu(*found) for found in re.findall(r"^(.+), (\d[\d.]*)$", listing, re.MULTILINE)]


def gpu_fault() -> str | None:
    """Return why this machine's GPUs cannot be used and what to install, or None if they work or there are none."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return None
    with warnings.catch_warnings(record=True) as complaints:
        warnings.simplefilter("always")
        if torch.cuda.is_available():
            return _missing_kernels()
    said = " ".join(str(complaint.message) for complaint in complaints)
    gpus, cuda = listed_gpus(), torch.version.cuda
    if not (gpus or "too old" in said or torch.cuda.device_count()):
        return None
    driver = int(gpus[0].driver.split(".")[0]) if gpus else None
    if cuda is None:
        build = _USUAL_BUILD if driver and driver >= _LEAST_DRIVER[13] else _OLDER_BUILD
        return f"This machine has a GPU, but torch {torch.__version__} was built without CUDA. {_install(build)}"
    least = _LEAST_DRIVER.get(int(cuda.split(".")[0]), max(_LEAST_DRIVER.values()))
    if "too old" in said or (driver and driver < least):
        found = f", {gpus[0].driver}," if gpus else ""
        cause = f"The NVIDIA driver{found} is too old for torch {torch.__version__}, which is built for CUDA {cuda}."
        if least == _LEAST_DRIVER[12] or (driver and driver < _LEAST_DRIVER[12]):
            return f"{cause} Have it updated to {least} or later."
        return f"{cause} It needs {least} or later. {_install(_OLDER_BUILD)}"
    return f"This machine has a GPU, but CUDA does not start. {said or 'Check CUDA_VISIBLE_DEVICES and the driver.'}"


def apple_gpu_fault() -> str | None:
    """Return why Apple's GPU cannot be used, or None if it gives the CPU's gradients in a small trial.

    What that GPU can do differs between versions of torch and macOS. The trial has the operations that have been
    missing or wrong there: sampling beyond an image's border, and BatchNorm's gradient in channels_last.
    """
    if not torch.backends.mps.is_available():
        return "PyTorch sees no Apple GPU."
    try:
        if torch.allclose(_trial_gradient("mps"), _trial_gradient("cpu"), rtol=1e-2, atol=1e-3):
            return None
        cause = "it gives other gradients than the CPU"
    except RuntimeError as error:
        cause = str(error).splitlines()[0]
    return f"Apple's GPU fails a trial with torch {torch.__version__}: {cause}. A later torch may pass it."


@torch.inference_mode(False)
@torch.enable_grad()
def _trial_gradient(device: str) -> torch.Tensor:
    def waves(*shape: int) -> torch.Tensor:
        return torch.arange(torch.Size(shape).numel(), device=device).sin().view(shape)

    images = F.grid_sample(waves(2, 3, 8, 8), 1.2 * waves(2, 8, 8, 2), padding_mode="border", align_corners=False)
    weights = waves(4, 3, 3, 3).requires_grad_()
    maps = F.conv2d(images.contiguous(memory_format=torch.channels_last), weights)
    F.batch_norm(maps, None, None, training=True).relu().mean().backward()
    return torch.as_tensor(weights.grad).cpu()


def _missing_kernels() -> str | None:
    built = [
        (kind, divmod(int(n), 10)) for kind, n in re.findall(r"(sm|compute)_(\d+)", str(torch.cuda.get_arch_list()))
    ]
    for index in range(torch.cuda.device_count() if built else 0):
        has = torch.cuda.get_device_capability(index)
        # A binary runs on later GPUs of its own generation, and PTX on any later GPU.
        if not any(needs <= has and (kind == "compute" or needs[0] == has[0]) for kind, needs in built):
            build = _OLDER_BUILD if has[0] <= _NEWEST_IN_OLDER_BUILD else _USUAL_BUILD
            return (
                f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(index)}, of compute "
                f"capability {has[0]}.{has[1]}. {_install(build)}"
            )
    return None


def _install(build: str) -> str:
    return (
        f"Install a build that fits:\n  pip install --force-reinstall torch=={torch.__version__.split('+')[0]} "
        f"torchvision --index-url https://download.pytorch.org/whl/{build}"
    )
