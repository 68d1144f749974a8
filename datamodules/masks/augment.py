"""Augmenting images together with their masks, so that a segmenter holds on other machines and on diseased lungs."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from chestlab.datamodules.loading.augment import affine_grid, uniform

_OPAQUE_SHARE = 0.3  # of the X-rays in a batch


def vary(images: Tensor, masks: Tensor, is_ct: bool) -> tuple[Tensor, Tensor]:
    """Return augmented `images` and their `masks`, all float (B, 1, size, size) in [0, 1].

    `is_ct` chooses the lesions and crops of CT instead of those of X-rays.
    """
    images, masks = _with_lesions(images, masks, is_ct)
    if not is_ct:
        count = round(_OPAQUE_SHARE * len(images))
        images = torch.cat([with_opaque_lungs(images[:count], masks[:count]), images[count:]])
    images, masks = _reframed(images, masks, is_ct)
    return _retoned(images), masks


def with_opaque_lungs(images: Tensor, masks: Tensor) -> Tensor:
    """Return the X-ray `images` with much of one or both lungs in `masks` made about as dense as the heart.

    That is how a large effusion, a collapse or a lobar pneumonia looks. Sets of masks hold few such films, so a
    segmenter would learn that lungs are dark, and cut the worst disease out of what the classifier sees.
    """
    size = images.shape[-1]
    across = torch.linspace(0, 1, size, device=images.device).view(1, 1, 1, -1)
    down = across.transpose(2, 3)
    middle, level = _mean_within(across, masks), _mean_within(down, masks)

    side = (across - middle) * _each(images, -1, 1).sign()
    sides = (side > 0) | (_each(images, 0, 1) < 0.2)
    # The opacity ends at a wavy line. It lies below that line, above it, or on both sides of it.
    below = down - level - _each(images, -0.2, 0.12) + 0.04 * _noise(images, 4)
    extent = _each(images, 0, 1)
    depth = torch.where(extent < 0.4, below, torch.where(extent < 0.55, -below, 1.0))
    # It reaches beyond the lung, or a dark rim would give the outline away.
    widened = (F.avg_pool2d(masks, 7, 1, 3) * _each(images, 2, 12)).clamp(max=1)
    region = F.avg_pool2d(widened * sides * (depth * _each(images, 20, 120)).sigmoid(), 3, 1, 1)

    is_lung = masks > 0.5
    between_lungs = (is_lung.cumsum(dim=3) > 0) & (is_lung.flip(3).cumsum(dim=3).flip(3) > 0) & ~is_lung
    heart = _mean_within(images, between_lungs & (down > level))
    density = heart * _each(images, 0.85, 1.12) + _each(images, 0, 0.04) * _noise(images, 6)
    smooth = F.avg_pool2d(images, 7, 1, 3, count_include_pad=False)
    opaque = density.maximum(smooth) + _each(images, -0.2, 0.5).relu() * (images - smooth)
    return images.lerp(opaque, region * _each(images, 0.7, 1.7).clamp(max=1)).clamp(0, 1)


def _with_lesions(images: Tensor, masks: Tensor, is_ct: bool) -> tuple[Tensor, Tensor]:
    """Paint hazy or dense patches into the lungs, and leave the masks as they are.

    The threshold rule drops such patches, so a segmenter trained on its masks would otherwise learn to drop them too.
    In a few CT slices the lungs are filled completely and their mask is emptied, or the segmenter would see dense lungs
    in any shoulder.
    """
    wall = (F.max_pool2d(F.avg_pool2d(masks, 4), 3, 1, 1) > 0.5) & (F.avg_pool2d(masks, 4) == 0)
    dense = (F.avg_pool2d(images, 4) * wall).sum(dim=(2, 3), keepdim=True) / wall.sum(dim=(2, 3), keepdim=True).clamp(1)
    field = _noise(images, 5) + 0.5 * _noise(images, 12) + 0.15 * _noise(images, 32)
    patches = ((field - _each(images, -0.6, 1.4)) * _each(images, 2, 10)).sigmoid()
    opacity = _each(images, 0.3, 1.3).clamp(max=1) if is_ct else _each(images, 0.2, 0.7)
    mottled = (opacity + _each(images, 0, 0.25) * _noise(images, 48)).clamp(0, 1)
    # A little beyond the mask, or the dark rim of partly filled pixels would give the outline away.
    reach = (3 * F.avg_pool2d(masks, 3, 1, 1)).clamp(max=1) if is_ct else F.avg_pool2d(masks, 5, 1, 2)
    chosen = _each(images, 0, 1) < (0.7 if is_ct else 0.3)
    lesion = (dense * _each(images, 0.94, 1.04)).clamp(max=1)
    filled = _each(images, 0, 1) < 0.1 * is_ct
    strength = torch.where(filled, F.max_pool2d(reach, 3, 1, 1), chosen * reach * patches * mottled)
    return images.lerp(images.maximum(lesion + filled * 0.02 * field), strength), masks * ~filled


def _reframed(images: Tensor, masks: Tensor, is_ct: bool) -> tuple[Tensor, Tensor]:
    """Zoom, shift, rotate and pad. CT varies most, from the scanner's whole field to a tight crop of the lungs."""
    zoom = uniform(images, *((-0.55, 0.55) if is_ct else (-0.15, 0.3))).exp()
    stretch = uniform(images, *((-0.3, 0.2) if is_ct else (-0.15, 0.15)))
    width, height = zoom * (-stretch / 2).exp() * uniform(images, -1, 1).sign(), zoom * (stretch / 2).exp()
    angle, (right, down) = uniform(images, -1, 1) * math.radians(10), (uniform(images, -0.15, 0.15) for _ in range(2))
    rows = [width * angle.cos(), -height * angle.sin(), right, width * angle.sin(), height * angle.cos(), down]
    grid = affine_grid(torch.stack(rows, dim=1).view(-1, 2, 3), *images.shape[2:])
    moved = F.grid_sample(torch.cat([images, masks], dim=1), grid, padding_mode="border", align_corners=False)
    beyond = (grid.abs() > 1).any(dim=-1)[:, None]
    # Scanners pad with black, and figures cut from papers with white.
    padding = _each(images, 0, 1)
    padded = torch.where(beyond & (padding < 0.75), (padding < 0.15).float(), moved[:, :1])
    frame = F.pad(torch.zeros_like(padded[..., 2:-2, 2:-2]), [2] * 4, value=1) * (_each(images, 0, 1) < 0.1)
    return padded.maximum(frame), moved[:, 1:] * ~beyond


def _retoned(images: Tensor) -> Tensor:
    """Vary the window, tone curve, shading, blur and noise."""
    black, white = _each(images, -0.25, 0.12), _each(images, 0.8, 1.15)
    images = ((images - black) / (white - black)).clamp(0, 1) ** _each(images, -0.6, 0.6).exp()
    images = images.lerp(F.avg_pool2d(images, 3, 1, 1, count_include_pad=False), _each(images, -0.7, 1))
    shading = 1 + _each(images, 0, 0.08) * _noise(images, 3)
    return (images * shading + _each(images, -0.02, 0.03).relu() * torch.randn_like(images)).clamp(0, 1)


def _mean_within(values: Tensor, region: Tensor) -> Tensor:
    return (values * region).sum(dim=(2, 3), keepdim=True) / region.sum(dim=(2, 3), keepdim=True).clamp(min=1)


def _noise(images: Tensor, cells: int) -> Tensor:
    coarse = torch.randn(len(images), 1, cells, cells, device=images.device)
    return F.interpolate(coarse, images.shape[2:], mode="bilinear")


def _each(images: Tensor, low: float, high: float) -> Tensor:
    return uniform(images, low, high).view(-1, 1, 1, 1)
