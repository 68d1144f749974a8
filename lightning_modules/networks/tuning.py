"""Training a large backbone in less memory: LoRA, freezing all but its last blocks, and gradient checkpointing."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, Self

import torch
from pydantic import Field, PositiveInt, model_validator
from torch import nn

from chestlab.errors import ChestlabError
from chestlab.lightning_modules.networks.backbones import Backbone
from chestlab.lightning_modules.networks.depths import weights_by_block
from chestlab.lightning_modules.networks.transformer_trunks import TransformersTrunk
from chestlab.settings import Settings

_DEFAULT_RANK = 16
_FEWEST_INPUTS = 16  # a narrower layer has nothing to save, and an adapter would bypass `narrow_convolutions`


class Tuning(Settings):
    """Which weights of a backbone are trained, and how. Layers after the backbone are always trained in full."""

    adapter: Literal["lora"] | None = Field(
        default=None, description="`lora` trains low-rank updates to the backbones, and merges them into the weights"
    )
    lora_rank: PositiveInt | None = Field(default=None, le=1024, description="The rank of those updates; by default 16")
    tuned_blocks: PositiveInt | None = Field(
        default=None, description="Train only this many blocks at the end of each backbone, and freeze the others"
    )
    gradient_checkpointing: bool = Field(
        default=False, description="Compute the backbones' activations again in the backward pass, to save memory"
    )

    @model_validator(mode="after")
    def _rank_needs_an_adapter(self) -> Self:
        if self.lora_rank and not self.adapter:
            raise ValueError("lora_rank needs --network.adapter lora")
        return self

    @property
    def tuning(self) -> dict[str, Any]:
        """The tuning settings that are switched on, by name."""
        return {name: value for name in Tuning.model_fields if (value := getattr(self, name))}


@contextmanager
def tuned(network: nn.Module, tuning: Tuning) -> Iterator[None]:
    """Set up every backbone in `network` for training, and make it a plain network again afterwards.

    Create the LightningModule and call `fit` inside the block. On leaving it, adapters are merged into the weights.

    Args:
        network: A backbone, or any module that contains backbones. Those that are wholly frozen stay as they are.
        tuning: What to train, and how.

    Raises:
        ChestlabError: If a backbone does not support a setting, or peft is needed and not installed.
    """
    with start_tuning(network, tuning):
        yield


def start_tuning(network: nn.Module, tuning: Tuning) -> ExitStack:
    """Do what entering `tuned` does, with the same arguments and errors. Closing the result does the rest."""
    backbones = [part for part in network.modules() if isinstance(part, Backbone)]
    with ExitStack() as undo:
        for backbone in backbones:
            if tuning.tuning and any(weight.requires_grad for weight in backbone.trunk.parameters()):
                _tune(backbone, tuning, undo)
        return undo.pop_all()


def _tune(backbone: Backbone, tuning: Tuning, undo: ExitStack) -> None:
    trainable = [weight for weight in backbone.trunk.parameters() if weight.requires_grad]
    undo.callback(_unfreeze, backbone, trainable)
    if tuning.tuned_blocks:
        _freeze_early_blocks(backbone, tuning.tuned_blocks)
    if tuning.adapter:
        undo.callback(_add_lora(backbone, tuning.lora_rank or _DEFAULT_RANK))
    if tuning.gradient_checkpointing:
        _set_checkpointing(backbone, True)
        undo.callback(_set_checkpointing, backbone, False)
    backbone.tuning = tuning.tuning
    backbone.train(backbone.training)


def _unfreeze(backbone: Backbone, weights: list[nn.Parameter]) -> None:
    for weight in weights:
        weight.requires_grad_(True)
    backbone.tuning = {}
    backbone.train(backbone.training)


def _freeze_early_blocks(backbone: Backbone, tuned_blocks: int) -> None:
    blocks = weights_by_block(backbone.trunk)
    if tuned_blocks >= len(blocks):  # the first one is the stem or the patch embedding
        raise ChestlabError(
            f"network.tuned_blocks is {tuned_blocks}, but {backbone.source} has {len(blocks) - 1} blocks in use after "
            "its first layer. Leave the setting out to train all of it."
        )
    for block in blocks[:-tuned_blocks]:
        for weight in block:
            weight.requires_grad_(False)


def _add_lora(backbone: Backbone, rank: int) -> Callable[[], object]:
    """Freeze the trunk and add adapters to its trainable layers. Returns the function that merges them."""
    try:
        from peft import LoraConfig, LoraModel
    except ImportError as error:
        raise ChestlabError('network.adapter needs peft. Install chestlab with it: ".[lora]"') from error
    layers = [name for name, layer in backbone.trunk.named_modules() if _takes_an_adapter(layer)]
    if not layers:
        raise ChestlabError(f"{backbone.source} has no plain Linear or Conv2d layer to which LoRA could be added.")
    config = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="|".join(map(re.escape, layers)))
    with torch.random.fork_rng(devices=[]):  # the same on every rank, whatever it has drawn before
        torch.default_generator.manual_seed(0)
        adapted = LoraModel(backbone.trunk, config, "default")
    _freeze_unused_adapters(backbone)
    return adapted.merge_and_unload


def _takes_an_adapter(layer: Any) -> bool:
    """Subclasses are left out: one that pads or standardises by itself would give other outputs after the merge."""
    is_plain = type(layer) is nn.Linear or (type(layer) is nn.Conv2d and layer.groups == 1)
    return is_plain and layer.weight.requires_grad and layer.weight.shape[1] >= _FEWEST_INPUTS


@torch.enable_grad()
def _freeze_unused_adapters(backbone: Backbone) -> None:
    """Some attention blocks read a layer's weight and never call the layer. Its unused adapter would stall DDP."""
    adapters = [weight for weight in backbone.trunk.parameters() if weight.requires_grad]
    was_training = backbone.training
    features = backbone.eval()(backbone.mean.new_zeros(1, 1, backbone.image_size, backbone.image_size))
    backbone.train(was_training)
    if not features.requires_grad:
        raise ChestlabError(f"{backbone.source} never calls its Linear or Conv2d layers, so LoRA cannot change it.")
    for adapter, gradient in zip(
        adapters, torch.autograd.grad(features.sum(), adapters, allow_unused=True), strict=True
    ):
        adapter.requires_grad_(gradient is not None)


def _set_checkpointing(backbone: Backbone, enable: bool) -> None:
    trunk = backbone.trunk
    try:
        if not isinstance(trunk, TransformersTrunk):
            trunk.set_grad_checkpointing(enable)
            return
        # transformers renamed these methods within version 5, and warns of the old names.
        kind = "activation" if hasattr(trunk.model, "activation_checkpointing_enable") else "gradient"
        if enable:  # the reentrant variant gives no gradients to the blocks that follow frozen ones
            getattr(trunk.model, f"{kind}_checkpointing_enable")({"use_reentrant": False})
        else:
            getattr(trunk.model, f"{kind}_checkpointing_disable")()
    except (AssertionError, AttributeError, NotImplementedError, ValueError) as error:  # each library has its own way
        raise ChestlabError(
            f"{backbone.source} does not support gradient checkpointing. Leave out network.gradient_checkpointing."
        ) from error
