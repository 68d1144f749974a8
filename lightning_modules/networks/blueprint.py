"""A network as plain data, from which it is built again without a download."""

from collections.abc import Collection
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt, PositiveInt
from torch import nn

from chestlab.component import Component
from chestlab.lightning_modules.networks.backbones import Backbone, RANet, create_backbone
from chestlab.lightning_modules.networks.network import Network
from chestlab.lightning_modules.networks.pooling import Pooling
from chestlab.lightning_modules.networks.sources import Source
from chestlab.lightning_modules.networks.view import View
from chestlab.settings import Listed, Settings


class Shape(Settings):
    """The settings that decide a `Network`'s architecture, apart from its image size and number of classes."""

    backbones: Annotated[list[Source], Listed] = Field(
        default=["resnet50.tv_in1k"],
        min_length=1,
        max_length=16,
        description="The networks that see the image, side by side",
    )
    view: View = View()
    blocks: Annotated[list[PositiveInt], Listed] = Field(
        default=[],
        max_length=64,
        description="The blocks of a vision transformer that give the features, from 1; by default its last",
    )
    spread: bool = Field(
        default=False, description="Take each feature's standard deviation over the image, beside its mean"
    )
    ignore_black: bool = Field(
        default=False, description="Pool features only where the image is not black: with `lungs: mask`, in the lungs"
    )
    lesion_output: bool = Field(
        default=False, description="The first backbone marks lesions. A checkpoint that has learnt this turns it on"
    )
    squeeze_excite: bool = Field(default=False, description="An SE block after each backbone")
    hidden: Annotated[list[Annotated[int, Field(gt=0, le=16_384)]], Listed] = Field(
        default=[], max_length=8, description="Widths of layers before the output, up to 16384 each"
    )
    dropout: float = Field(default=0, ge=0, lt=1, description="Before each of those layers, and the output")
    frozen: bool = Field(default=False, description="Leave the backbones as they are, BatchNorm statistics included")
    head: Component | None = Field(default=None, description="Your own module in place of the output layer")
    pooling: Pooling | None = Field(
        default=None, description="Of a scan's slices: `attention` (the default), `mean`, `max` or `top_k`"
    )

    def build(
        self, image_size: int, num_classes: int, pretrained: Collection[int] = (), timm_vit_only: bool = False
    ) -> Network:
        """Build the network.

        Args:
            image_size: The side of its input in pixels.
            num_classes: The number of its logits. With 0 it returns features.
            pretrained: The positions of the backbones whose published weights are downloaded.
            timm_vit_only: As for `Backbone`.

        Raises:
            ChestlabError: If a backbone cannot be created, or cannot take that size.
        """
        shared: dict[str, Any] = {"image_size": image_size, "view": self.view, "blocks": self.blocks}
        backbones = [
            create_backbone(source, pretrained=position in pretrained, timm_vit_only=timm_vit_only, **shared)
            for position, source in enumerate(self.backbones)
        ]
        if self.lesion_output:
            backbones[0].add_lesion_output()
        names = ("spread", "ignore_black", "squeeze_excite", "hidden", "dropout", "frozen", "head", "pooling")
        return Network(backbones, num_classes, **{name: getattr(self, name) for name in names})


class Blueprint(Shape):
    """All that is needed to build a network again, without its weights."""

    image_size: PositiveInt
    num_classes: NonNegativeInt
    timm_vit_only: bool = True  # `of` always sets it, so the default serves checkpoints from before it existed

    @classmethod
    def of(cls, module: nn.Module) -> Self | None:
        """Describe a `Network`, or a backbone as a network without classes.

        Returns:
            None if `module` or a backbone is of a user's subclass, or if its backbones differ in their settings.
        """
        network = module if type(module) is Network else None
        backbones: list[Any] = list(network.backbones) if network else [module]
        if any(type(one) not in (Backbone, RANet) for one in backbones):
            return None
        first, sources = backbones[0], [one.source for one in backbones]
        if any(
            (one.view, one.image_size, one.blocks) != (first.view, first.image_size, first.blocks) for one in backbones
        ):
            return None
        options: dict[str, Any] = (
            {**network.options, "frozen": network.frozen, "num_classes": network.num_classes}
            if network
            else {"num_classes": 0}
        )
        # So a network that is used whole stays whole, even if a later timm can give its blocks.
        options["timm_vit_only"] = all(one.is_timm_vit for one in backbones if one.reads_blocks)
        options["lesion_output"] = first.lesion_output is not None
        return cls(**options, backbones=sources, view=first.view, blocks=first.blocks, image_size=first.image_size)

    def network(self) -> Network:
        """Return the network with random weights. Nothing is downloaded."""
        return self.build(self.image_size, self.num_classes, timm_vit_only=self.timm_vit_only)
