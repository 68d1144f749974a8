"""One or more backbones side by side, joined by linear layers."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn

from chestlab.component import Component
from chestlab.errors import ChestlabError
from chestlab.lightning_modules.networks.attention import SqueezeExcite
from chestlab.lightning_modules.networks.backbones import Backbone
from chestlab.lightning_modules.networks.pooling import Pooling, ScanPooling


class Network(nn.Module):
    """Images (B, 1, H, W) in [0, 1] -> logits (B, `num_classes`); with no classes, the features.

    Each backbone's map passes an optional SE block and is averaged; with `spread`, its standard deviation is taken
    too. The results are concatenated and pass the `hidden` layers, whose output is what a classical head is fitted on.
    `head` names a module to use as the output layer; it is built as `Head(num_features, num_classes, **init_args)`.
    With `pooling`, it also takes scans (B, slices, 1, H, W).
    """

    def __init__(
        self,
        backbones: Sequence[Backbone],
        num_classes: int,
        *,
        spread: bool = False,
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
        return [backbone(images) for backbone in self.backbones]

    def embed(self, maps: Sequence[Tensor]) -> Tensor:
        attended = [attend(one) for attend, one in zip(self.attention, maps, strict=True)]
        pooled = [one.mean(dim=(2, 3)) for one in attended]
        if self.options["spread"]:
            pooled += [_spread(one) for one in attended]
        return self.hidden(torch.cat(pooled, dim=1))

    def features(self, images: Tensor, mirror: bool = False) -> Tensor:
        """With `mirror`, the mean over each image and its mirror image."""
        features = self.embed(self.feature_maps(images))
        return (features + self.features(images.flip(-1))) / 2 if mirror else features

    def forward(self, images: Tensor) -> Tensor:
        if images.ndim == 4:
            return self.output(self.features(images))
        if self.pooling is None:
            raise ChestlabError("These are scans, so the Network needs a `pooling`, such as 'attention'.")
        return self.output(self.pooling(self.features(images.flatten(0, 1)).unflatten(0, images.shape[:2])))


def _spread(maps: Tensor) -> Tensor:
    """Each channel's standard deviation. In float16 the 1e-8 would round to 0, where the root has no gradient."""
    exact = maps.to(torch.promote_types(maps.dtype, torch.float32))
    return (exact.var(dim=(2, 3), correction=0) + 1e-8).sqrt().to(maps.dtype)
