"""Augmentation of whole batches on their own device, with its own random draw for every sample."""

import math
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from chestlab.settings import Probability, Settings


class Draws:
    """The random numbers of an augmentation, from torch's generator for the images' device."""

    def uniform(self, images: Tensor, low: float, high: float) -> Tensor:
        """Return a uniform number from `low` to `high` for each of `images`."""
        return uniform(images, low, high)

    def normal(self, images: Tensor) -> Tensor:
        """Return a standard normal number for each pixel of `images`."""
        return torch.randn_like(images)


class SeededDraws(Draws):
    """Draws for each image from its own one of `seeds`, so its numbers are the same in any batch and on any device."""

    def __init__(self, seeds: Iterable[int]) -> None:
        self._generators = [torch.Generator().manual_seed(seed) for seed in seeds]

    def uniform(self, images: Tensor, low: float, high: float) -> Tensor:
        drawn = [torch.empty(1).uniform_(low, high, generator=one) for one in self._generators]
        return torch.cat(drawn).to(images.device, non_blocking=images.is_cuda)

    def normal(self, images: Tensor) -> Tensor:
        drawn = [torch.randn(images.shape[1:], generator=one) for one in self._generators]
        return torch.stack(drawn).to(images.device, non_blocking=images.is_cuda)


_FRESH = Draws()


class Augmentation(Settings):
    """Random changes to training images. Call it on a float batch (B, 1, H, W) in [0, 1] to get an augmented one.

    The defaults are TSRNet's: random crops and horizontal flips.
    """

    min_crop_area: float = Field(
        default=0.7, gt=0, le=1, description="The smallest share of an image that a crop keeps"
    )
    rotation: float = Field(default=0, ge=0, le=180, description="The largest rotation, in degrees either way")
    horizontal_flip: Probability = Field(default=0.5, description="The probability of a left-right flip")
    vertical_flip: Probability = Field(default=0, description="The probability of a top-bottom flip")
    brightness: Probability = Field(default=0, description="The largest relative change in brightness")
    contrast: Probability = Field(default=0, description="The largest relative change in contrast")
    gamma: float = Field(default=1, ge=1, le=4, description="The largest gamma exponent; the smallest is its inverse")
    blur: Probability = Field(default=0, description="The probability that an image is blurred")
    sharpen: float = Field(
        default=0, ge=0, le=4, description="How much fine and coarse detail may be boosted, as X-ray machines do"
    )
    jpeg: Probability = Field(default=0, description="The probability that an image gets JPEG artefacts")
    noise: Probability = Field(default=0, description="The largest standard deviation of added Gaussian noise")
    erase: Probability = Field(default=0, description="The probability that a grey box covers part of an image")

    def __call__(self, images: Tensor, draws: Draws = _FRESH) -> Tensor:
        return self.alter_tone(self.move(images, draws), draws)

    def alter_tone(self, images: Tensor, draws: Draws = _FRESH) -> Tensor:
        """Return `images` with the changes that move no pixel, from brightness to erased boxes."""
        if self.brightness or self.contrast:
            images = self._jitter(images, draws)
        if self.gamma > 1:
            images = images.pow(self.gamma ** draws.uniform(images, -1, 1).view(-1, 1, 1, 1))
        if self.blur:
            images = self._blur(images, draws)
        if self.sharpen:
            images = self._sharpen(images, draws)
        if self.noise:
            strength = draws.uniform(images, 0, self.noise).view(-1, 1, 1, 1)
            images = torch.addcmul(images, strength, draws.normal(images)).clamp_(0, 1)
        if self.jpeg:
            images = self._compress(images, draws)
        return self._erase(images, draws) if self.erase else images

    def move(self, images: Tensor, draws: Draws = _FRESH) -> Tensor:
        """Return `images` cropped, flipped and rotated. All channels move alike, so one of them may be a mask."""
        area = draws.uniform(images, self.min_crop_area, 1)
        # The aspect ratio lies between 3:4 and 4:3, or closer to 1 where the crop would not fit otherwise.
        aspect = (draws.uniform(images, -1, 1) * (-area.log()).clamp(max=math.log(4 / 3))).exp()
        width, height = (area * aspect).sqrt(), (area / aspect).sqrt()
        shift_x, shift_y = draws.uniform(images, -1, 1) * (1 - width), draws.uniform(images, -1, 1) * (1 - height)
        width = torch.where(draws.uniform(images, 0, 1) < self.horizontal_flip, -width, width)
        height = torch.where(draws.uniform(images, 0, 1) < self.vertical_flip, -height, height)
        angle = draws.uniform(images, -1, 1) * math.radians(self.rotation)
        cos, sin = angle.cos(), angle.sin()
        matrix = torch.stack([width * cos, -height * sin, shift_x, width * sin, height * cos, shift_y], dim=1)
        grid = affine_grid(matrix.view(-1, 2, 3), *images.shape[2:])
        return F.grid_sample(images, grid, padding_mode="zeros" if self.rotation else "border", align_corners=False)

    def _jitter(self, images: Tensor, draws: Draws) -> Tensor:
        brightness = draws.uniform(images, 1 - self.brightness, 1 + self.brightness).view(-1, 1, 1, 1)
        contrast = draws.uniform(images, 1 - self.contrast, 1 + self.contrast).view(-1, 1, 1, 1)
        mean = images.mean(dim=(1, 2, 3), keepdim=True)
        return torch.addcmul(mean * (1 - contrast) * brightness, images, contrast * brightness).clamp_(0, 1)

    def _blur(self, images: Tensor, draws: Draws) -> Tensor:
        count, size = len(images), images.shape[-1]
        radius = math.ceil(4 * size / 224)
        sigma = draws.uniform(images, 0.1, 2) * size / 224  # MoCo v2's range, which is for 224 pixels
        sigma = torch.where(draws.uniform(images, 0, 1) < self.blur, sigma, 1e-3)
        offsets = torch.arange(-radius, radius + 1, device=images.device)
        kernels = (-0.5 * (offsets / sigma[:, None]) ** 2).softmax(dim=1)
        # With the samples as channels, one grouped convolution gives each its own kernel.
        stack = F.pad(images.transpose(0, 1), [radius] * 4, mode="replicate")
        stack = F.conv2d(stack, kernels.view(count, 1, 1, -1), groups=count)
        return F.conv2d(stack, kernels.view(count, 1, -1, 1), groups=count).transpose(0, 1).clamp_(0, 1)

    def _sharpen(self, images: Tensor, draws: Draws) -> Tensor:
        """Unsharp masks at two scales. Detail may be flattened too, by up to a third as much."""
        size = images.shape[2:]
        for scale in (2, 8):
            coarse = F.interpolate(F.avg_pool2d(images, scale), size, mode="bilinear")
            amount = draws.uniform(images, -self.sharpen / 3, self.sharpen).view(-1, 1, 1, 1) / math.log2(2 * scale) * 2
            images = torch.addcmul(images, amount, images - coarse)
        return images.clamp_(0, 1)

    def _compress(self, images: Tensor, draws: Draws) -> Tensor:
        """Imitate JPEG: round the cosine transform of each 8x8 block, more coarsely at higher frequencies."""
        height, width = images.shape[2:]
        order = torch.arange(8, device=images.device)
        basis = F.normalize(((2 * order + 1) * order[:, None] * (math.pi / 16)).cos(), dim=1)
        padded = F.pad(images, [0, -width % 8, 0, -height % 8], mode="replicate")
        spectrum = basis @ padded.unflatten(3, (-1, 8)).unflatten(2, (-1, 8)).transpose(3, 4) @ basis.T
        step = draws.uniform(images, 0.1, 0.7).view(-1, 1, 1, 1, 1, 1) * (10 + 8 * (order + order[:, None])) / 255
        rounded = (basis.T @ ((spectrum / step).round() * step) @ basis).transpose(3, 4).reshape(padded.shape)
        chosen = (draws.uniform(images, 0, 1) < self.jpeg).view(-1, 1, 1, 1)
        return torch.where(chosen, rounded[..., :height, :width].clamp(0, 1), images)

    def _erase(self, images: Tensor, draws: Draws) -> Tensor:
        """Paint a box of 10 to 40% of each side in one grey, as a label or a marker would."""

        def stretch(size: int) -> Tensor:
            centre, reach = (
                draws.uniform(images, 0, size)[:, None],
                draws.uniform(images, 0.05 * size, 0.2 * size)[:, None],
            )
            return (torch.arange(size, device=images.device) - centre).abs() < reach

        chosen = (draws.uniform(images, 0, 1) < self.erase).view(-1, 1, 1)
        box = chosen & stretch(images.shape[2])[:, :, None] & stretch(images.shape[3])[:, None, :]
        return torch.where(box[:, None], draws.uniform(images, 0, 1).view(-1, 1, 1, 1), images)


class ContrastiveAugmentation(Augmentation):
    """The stronger augmentation of MoCo v2, without its changes of colour."""

    min_crop_area: float = Field(default=0.2, gt=0, le=1)
    brightness: Probability = 0.4
    contrast: Probability = 0.4
    blur: Probability = 0.5


def affine_grid(matrix: Tensor, height: int, width: int) -> Tensor:
    """Return what `F.affine_grid` does for `matrix` (B, 2, 3): a sampling grid (B, height, width, 2).

    It is computed as one outer sum, because on a CPU torch's matrix product costs more than the rest of the
    augmentation.
    """
    down, across = ((2 * torch.arange(size, device=matrix.device)[:, None] + 1) / size - 1 for size in (height, width))
    middle_row = (matrix[:, None, :, 0] * across + matrix[:, None, :, 2]).view(-1, 1, 2 * width)
    slope = matrix[:, None, :, 1].repeat(1, 1, width)
    return torch.addcmul(middle_row, down, slope).view(-1, height, width, 2)


def uniform(images: Tensor, low: float, high: float) -> Tensor:
    """Return a uniform random number from `low` to `high` for each of `images`, on their device."""
    return torch.empty(len(images), device=images.device).uniform_(low, high)
