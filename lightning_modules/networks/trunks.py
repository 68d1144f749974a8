"""Creating timm networks by name."""

from collections.abc import Callable
from typing import Any

import timm
from timm.models.densenet import DenseNet
from timm.models.resnet import BasicBlock, ResNet

from chestlab.errors import ChestlabError, did_you_mean

# For the smoke profile, the demo and the tests. They have no pretrained weights.
TINY: dict[str, Callable[[], Any]] = {
    "tiny_resnet": lambda: ResNet(
        BasicBlock,  # type: ignore[arg-type]
        layers=(1, 1, 1, 1),
        channels=(16, 16, 32, 32),
        stem_type="deep",
        stem_width=8,
        output_stride=8,
        zero_init_last=False,
        num_classes=0,
    ),
    "tiny_densenet": lambda: DenseNet(growth_rate=8, block_config=(2, 3), num_classes=0),
}


def create_trunk(name: str, pretrained: bool, image_size: int) -> Any:
    if name in TINY:
        if pretrained:
            raise ChestlabError(f"{name} has no pretrained weights. Add --network.pretrained false.")
        return TINY[name]()
    # Only timm's own registry: a name such as `hf-hub:...` in a stored model must not make us fetch anything.
    if not timm.is_model(name):
        raise ChestlabError(f"timm has no network '{name}'.{did_you_mean(name.split('.')[0], timm.list_models())}")
    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        known = ", ".join(timm.list_pretrained(name.split(".")[0] + ".*"))
        raise ChestlabError(f"timm has no weights named '{name}'. It has: {known}.") from error
    options: dict[str, Any] = {"img_size": image_size} if config and config.fixed_input_size else {}
    try:
        return timm.create_model(name, pretrained=pretrained, num_classes=0, **options)
    except Exception as error:  # the hub client raises all kinds
        cause = str(error).strip().split("\n")[0]
        if not pretrained:
            raise ChestlabError(f"{name} cannot be built for {image_size}-pixel images: {cause}") from error
        raise ChestlabError(
            f"The pretrained weights of {name} could not be loaded: {cause}\n"
            "Download them on a machine with a network and copy its Hugging Face cache (HF_HOME) here, "
            "or train from random weights with --network.pretrained false."
        ) from error
