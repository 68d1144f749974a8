"""One or more backbones side by side, joined by linear layers."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Self, cast

import torch
from torch import Tensor, nn

from chestlab.component import Component
from chestlab.errors import ChestlabError
from chestlab.lightning_modules.networks.attention import SqueezeExcite
from chestlab.lightning_modules.networks.backbones import Backbone
from chestlab.lightning_modules.networks.pooling import Pooling, ScanPooling
from chestlab.lightning_modules.networks.shrinking import shrink

_NEARLY_BLACK = 0.02


class Network(nn.Module):
    """A classifier on one or more backbones: images (B, 1, H, W) in [0, 1] -> logits (B, `num_classes`).

    Each backbone's feature map is averaged over the image. The results are concatenated and pass the `hidden` layers,
    whose output is what a classical head is fitted on.

    Args:
        backbones: From `create_backbone`.
        num_classes: The number of logits. With 0, the network returns its features.
        spread: Pool each feature's standard deviation beside its mean.
        ignore_black: Pool only where the image is not black, such as in masked lungs.
        squeeze_excite: Put a squeeze-and-excitation block after each backbone.
        hidden: The widths of the layers before the output.
        dropout: The probability of dropout before each of those layers, and before the output.
        frozen: Leave the backbones as they are, BatchNorm statistics included.
        head: A module in place of the output layer, built as `Head(num_features, num_classes, **init_args)`.
        pooling: How to pool slices. With it, the network also takes scans (B, slices, 1, H, W).

    Raises:
        ChestlabError: If it is called on scans and has no `pooling`.
    """

    def __init__(
        self,
        backbones: Sequence[Backbone],
        num_classes: int,
        *,
        spread: bool = False,
        ignore_black: bool = False,
        squeeze_excite: bool = False,
        hidden: Sequence[int] = (),
        dropout: float = 0.0,
        frozen: bool = False,
        head: Component | None = None,
        pooling: Pooling | None = None,
    ) -> None:
        super().__init__()
        widths = [(1 + spread) * sum(backbone.num_features for backbone in backbones), *hidden]
        self.num_features, self.num_classes, self.frozen = widths[-1], num_classes, frozen
        self.options: dict[str, Any] = {
            "spread": spread,
            "ignore_black": ignore_black,
            "squeeze_excite": squeeze_excite,
            "hidden": list(hidden),
            "dropout": dropout,
            "head": head,
        }
        self.options["pooling"] = pooling
        self.backbones = nn.ModuleList(backbones)
        self.attention = nn.ModuleList(
            SqueezeExcite(backbone.num_features) if squeeze_excite else nn.Identity() for backbone in backbones
        )
        self.hidden = nn.Sequential()
        for inputs, outputs in pairwise(widths):
            self.hidden.extend(nn.Sequential(nn.Dropout(dropout), nn.Linear(inputs, outputs), nn.ReLU()))
        self.output: nn.Module = nn.Identity()
        if num_classes:
            layer = (
                head.build(widths[-1], num_classes, must_be=nn.Module) if head else nn.Linear(widths[-1], num_classes)
            )
            self.output = nn.Sequential(nn.Dropout(dropout), layer)
        self.pooling = ScanPooling(pooling, widths[-1]) if pooling else None
        if frozen:
            self.backbones.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        if self.frozen:
            self.backbones.eval()  # or their BatchNorm statistics would still move
        return self

    def feature_maps(self, images: Tensor) -> list[Tensor]:
        """Return each backbone's feature map (B, C, h, w) of images (B, 1, H, W)."""
        return [backbone(images) for backbone in self.backbones]

    def embed(self, maps: Sequence[Tensor], images: Tensor, kept: Tensor | None = None) -> Tensor:
        """Return the features (B, `num_features`), from the `feature_maps` of `images`.

        `kept` (B, 1, h, w) is 0 at places that were not computed, if there are any.
        """
        attended = [attend(one) for attend, one in zip(self.attention, maps, strict=True)]
        weights = [
            self.pooling_weights(images, cast(Backbone, backbone), one.shape[-1], kept)
            if self.options["ignore_black"] or kept is not None
            else None
            for backbone, one in zip(self.backbones, maps, strict=True)
        ]
        pooled = list(map(_mean, attended, weights))
        if self.options["spread"]:
            pooled += map(_spread, attended, weights)
        return self.hidden(torch.cat(pooled, dim=1))

    def pooling_weights(self, images: Tensor, backbone: Backbone, side: int, kept: Tensor | None = None) -> Tensor:
        """Return how much each place of a backbone's feature map counts: (B, 1, side, side), with a mean of 1."""
        shares = visible_shares(images, backbone, side) + 1e-6  # so that a wholly black image is pooled evenly
        if not self.options["ignore_black"]:
            shares = torch.ones_like(shares)
        if kept is not None:
            shares = shares * kept
        return shares / shares.mean(dim=(2, 3), keepdim=True)

    def features(self, images: Tensor, mirror: bool = False, maps: Sequence[Tensor] | None = None) -> Tensor:
        """Return the features (B, `num_features`) of images; with `mirror`, averaged with their mirror images'.

        `maps` are the images' `feature_maps`, if they have been computed already.
        """
        features = self.embed(maps or self.feature_maps(images), images)
        return (features + self.features(images.flip(-1))) / 2 if mirror else features

    def forward(self, images: Tensor) -> Tensor:
        if images.ndim == 4:
            return self.output(self.features(images))
        if self.pooling is None:
            raise ChestlabError("These are scans, so the Network needs a `pooling`, such as 'attention'.")
        return self.output(self.pooling(self.features(images.flatten(0, 1)).unflatten(0, images.shape[:2])))


def visible_shares(images: Tensor, backbone: Backbone, side: int) -> Tensor:
    """Return (B, 1, side, side): how much of each place in the backbone's feature map is not black in `images`."""
    visible = backbone.view.without_margin((images.float() / _NEARLY_BLACK).clamp(max=1))
    return shrink(visible, side).float()


def _mean(maps: Tensor, weights: Tensor | None) -> Tensor:
    return (maps if weights is None else maps * weights).mean(dim=(2, 3))


def _spread(maps: Tensor, weights: Tensor | None) -> Tensor:
    """In float32: in float16 the 1e-8 would round to 0, where the root has no finite gradient."""
    deviations = maps.float() - _mean(maps.float(), weights)[..., None, None]
    return (_mean(deviations.square(), weights) + 1e-8).sqrt().to(maps.dtype)
