"""Creating the network inside a backbone, from any of its sources."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import timm
import torch
from timm.models._hub import load_model_config_from_hf, load_model_config_from_path
from timm.models.densenet import DenseNet
from timm.models.resnet import BasicBlock, ResNet
from timm.models.vision_transformer import VisionTransformer
from torch import nn

from chestlab.component import refuse_if_untrusted
from chestlab.errors import ChestlabError, did_you_mean
from chestlab.lightning_modules.networks import transformer_trunks
from chestlab.lightning_modules.networks.chest_models import CHEST_MODELS
from chestlab.lightning_modules.networks.sources import RANET, TIMM_HUB, TRANSFORMERS, Architecture, Source, users_class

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
    "tiny_vit": lambda: VisionTransformer(
        32, 4, num_classes=0, embed_dim=32, depth=3, num_heads=2, dynamic_img_size=True
    ),
}


def create_trunk(source: Source, pretrained: bool, image_size: int) -> tuple[Any, Source]:
    """Create the network inside a backbone.

    Args:
        source: Its name, its architecture, or a user's class.
        pretrained: Whether to download its published weights.
        image_size: The side of its input in pixels, for a network whose weights depend on it.

    Returns:
        The network, and a source that builds it again without a download.

    Raises:
        ChestlabError: If the name is unknown, the download fails, or the network cannot be built at that size.
    """
    if component := users_class(source):
        return component.build(must_be=nn.Module), source
    if isinstance(source, Architecture):
        with _explained(source.name, False, image_size):
            if source.library == "transformers":
                return transformer_trunks.from_architecture(source), source
            trunk = _from_registry(source.name, False, image_size, source.config)
            # Without `forward_features`, a backbone takes what the whole network returns.
            return (nn.Sequential(OrderedDict(model=trunk)) if source.pools_itself else trunk), source
    name = str(source)
    if name in TINY:
        if pretrained:
            raise ChestlabError(f"{name} has no pretrained weights. Add --network.pretrained false.")
        return TINY[name](), name
    if name in CHEST_MODELS:
        with _explained(name, pretrained, image_size):
            return transformer_trunks.from_short_name(name, pretrained)
    if not name.startswith((*TIMM_HUB, TRANSFORMERS)):
        return _from_registry(name, pretrained, image_size, {}), name
    refuse_if_untrusted(f"a download of {name}")
    with _explained(name, True, image_size):
        if name.startswith(TRANSFORMERS):
            return transformer_trunks.from_hub(name.removeprefix(TRANSFORMERS), pretrained)
        return _from_timm_hub(name, pretrained, image_size)


def may_be_another_transformer(source: Source) -> bool:
    """Return whether `source` could be a transformer other than timm's `VisionTransformer`, without building it."""
    name = str(source)
    if name in TINY or name.startswith(RANET):
        return False
    if ":" in name or not timm.is_model(name):
        return True
    return timm.model_entrypoint(name).__module__ not in (VisionTransformer.__module__, ResNet.__module__)


def suits_sgd(name: str) -> bool:
    """Return whether MoCo v2's SGD suits a backbone, as it does a CNN with BatchNorm. Nothing is downloaded.

    A model on a hub is judged by timm's network of the same name, and gets AdamW if there is none. Of a user's class
    nothing is known, so it keeps SGD.
    """
    if name.startswith(RANET) or users_class(name):
        return True
    name = name.rpartition("/")[2] if name.startswith(TIMM_HUB) else name
    if name not in TINY and (":" in name or not timm.is_model(name)):
        return False
    with torch.device("meta"):  # its weights take no memory or time
        return is_batch_norm_cnn(TINY[name]() if name in TINY else timm.create_model(name.partition(".")[0]))


def is_batch_norm_cnn(network: nn.Module) -> bool:
    """Return whether `network` has BatchNorm layers, and none of the LayerNorm layers of a transformer."""
    norms = [layer for layer in network.modules() if isinstance(layer, nn.BatchNorm2d | nn.LayerNorm)]
    return bool(norms) and all(isinstance(layer, nn.BatchNorm2d) for layer in norms)


def _from_registry(name: str, pretrained: bool, image_size: int, options: dict[str, Any]) -> Any:
    if not timm.is_model(name) or ":" in name:
        known = [*timm.list_models(), *CHEST_MODELS]
        raise ChestlabError(f"timm has no network '{name}'.{did_you_mean(name.split('.')[0], known)}")
    try:
        config = timm.get_pretrained_cfg(name)
    except RuntimeError as error:
        tags = ", ".join(timm.list_pretrained(name.split(".")[0] + ".*"))
        raise ChestlabError(f"timm has no weights named '{name}'. It has: {tags}.") from error
    options = ({"img_size": image_size} if config and config.fixed_input_size else {}) | options | {"num_classes": 0}
    try:
        with _explained(name, pretrained, image_size):
            # Given here, these two cannot come from a stored model's options.
            return timm.create_model(name, pretrained=pretrained, checkpoint_path=None, **options)
    except ChestlabError:
        if pretrained:  # if it fails without a download too, the size is at fault
            _from_registry(name, False, image_size, options)
        raise


def _from_timm_hub(name: str, pretrained: bool, image_size: int) -> tuple[Any, Architecture]:
    scheme, _, place = name.partition(":")
    read = load_model_config_from_path if scheme == "local-dir" else load_model_config_from_hf
    config, architecture, options = read(place)
    options = options | ({"img_size": image_size} if config.get("fixed_input_size") else {}) | {"num_classes": 0}
    trunk = timm.create_model(name, pretrained=pretrained, **options)
    return trunk, Architecture(library="timm", name=architecture, config=options)


@contextmanager
def _explained(name: str, downloads: bool, image_size: int) -> Iterator[None]:
    try:
        yield
    except ChestlabError:
        raise
    except Exception as error:  # the hub client raises all kinds
        cause = str(error).strip().split("\n")[0] or type(error).__name__
        if not downloads:
            raise ChestlabError(f"{name} cannot be built for {image_size}-pixel images: {cause}") from error
        raise ChestlabError(
            f"The pretrained weights of {name} could not be loaded: {cause}\n"
            "Download them on a machine with a network and give the file as --network.checkpoint, "
            "or train from random weights with --network.pretrained false."
        ) from error
