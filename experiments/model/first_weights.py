"""The weights that a run starts from: published ones, a file, or an earlier run's."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

from torch import Tensor, nn

from chestlab.errors import ChestlabError
from chestlab.experiments.config.backbone_card import read_backbone_card
from chestlab.experiments.config.network import NetworkSettings
from chestlab.experiments.model.card import CARD, read_card
from chestlab.experiments.store.folder import WEIGHTS
from chestlab.lightning_modules.networks import Backbone, Network
from chestlab.lightning_modules.networks.sources import TRANSFORMERS, local_folder
from chestlab.lightning_modules.networks.transfer import load_backbone, load_weights, read_checkpoint
from chestlab.lightning_modules.networks.transformer_trunks import published_statistics
from chestlab.lightning_modules.networks.trunks import may_be_another_transformer
from chestlab.storage import file_hash, fingerprint

_ON_A_HUB = ("model.safetensors", "pytorch_model.bin")
_IN_A_FOLDER = (f"model/{WEIGHTS}", WEIGHTS, *_ON_A_HUB)


def first_network(
    settings: NetworkSettings, image_size: int, classes: list[str], fresh: Sequence[int], legacy: bool = False
) -> Network:
    """Build a network with its initial weights.

    Args:
        settings: The architecture, and where its weights come from.
        image_size: The width and height of its input.
        classes: The names of its outputs. If a checkpoint has the same classes, its output layers are loaded too.
        fresh: The indices of the backbones to load. The others keep random weights, for the caller to replace.
        legacy: Build it as `migrations.has_legacy_networks` describes.

    Raises:
        ChestlabError: If weights cannot be read or downloaded, or do not fit.
    """
    checkpoints = settings.checkpoints
    if settings.lesion_output and not (checkpoints[0] and _marks_lesions(checkpoints[0])):
        raise ChestlabError("network.lesion_output needs a checkpoint that was pretrained with lesion masks.")
    published = [place for place in fresh if settings.pretrained and not checkpoints[place]]
    network = settings.build(image_size, len(classes), published, timm_vit_only=legacy)
    for place in fresh:
        if path := checkpoints[place]:
            weights = _same_decision(path, classes) or read_checkpoint(weights_file(path))
            twins_first = dict(sorted(weights.items(), key=lambda item: f"backbones.{place}." not in item[0]))
            backbone = cast(Backbone, network.backbones[place])
            if not legacy and (statistics := _own_statistics(settings.names[place], path)):
                backbone.use_statistics(statistics)  # chestlab's own weights hold theirs, which replace these
            load_backbone(backbone, twins_first, path)
    if checkpoints[0] and (weights := _same_decision(checkpoints[0], classes)):
        with suppress(ChestlabError):  # layers of another shape keep their random weights
            layers = {name: getattr(network, name) for name in ("attention", "hidden", "output")}
            load_weights(nn.ModuleDict(layers), weights)
    return network


def weights_file(checkpoint: Path) -> Path:
    """Return the file of weights for a `checkpoint`, which is a file, a run folder or a downloaded model's folder.

    Raises:
        ChestlabError: If there is no such file.
    """
    if checkpoint.is_file():
        return checkpoint
    if found := [checkpoint / name for name in _IN_A_FOLDER if (checkpoint / name).is_file()]:
        return found[0]
    problem = "holds no finished model and no file of weights" if checkpoint.exists() else "does not exist"
    raise ChestlabError(f"The checkpoint {checkpoint} {problem}.")


def weights_hash(settings: NetworkSettings) -> str | None:
    """Return a hash of the contents of the local weights that `settings` names, or None if it names none."""
    folders = list(map(local_folder, settings.backbones))
    for place, (folder, checkpoint) in enumerate(zip(folders, settings.checkpoints, strict=True)):
        if folder and checkpoint and not any((folder / name).is_file() for name in _IN_A_FOLDER):
            folders[place] = None  # it gives the architecture alone
    places = [*settings.checkpoints, *folders]
    hashes = {path: file_hash(weights_file(path)) for path in set(places) if path}
    return (
        fingerprint([path and hashes[path] for path in places])
        if any(places[1:])
        else next(iter(hashes.values()), None)
    )


def building_key(settings: NetworkSettings) -> dict[str, Any]:
    """Return the parts of a step's key in which the network of `settings` may differ from a legacy one."""
    reads_blocks = bool(settings.blocks) and any(map(may_be_another_transformer, settings.backbones))
    return {"reads_blocks": reads_blocks, "normalisation": normalisation_key(settings)}


def normalisation_key(settings: NetworkSettings) -> list[Any]:
    """Return what determines the input normalisation of each checkpoint in `settings`, without downloading anything."""
    parts: list[Any] = []
    for name, checkpoint in zip(settings.names, settings.checkpoints, strict=True):
        if checkpoint is None or weights_file(checkpoint).name == WEIGHTS:
            continue
        if name.startswith(TRANSFORMERS) and not local_folder(name):
            parts.append(_statistics_beside(checkpoint) or "the repository's")
        elif statistics := _own_statistics(name, checkpoint):
            parts.append(statistics)
    return parts


def _marks_lesions(checkpoint: Path) -> bool:
    return any(key.endswith("backbones.0.lesion_output.weight") for key in read_checkpoint(weights_file(checkpoint)))


def _own_statistics(backbone: str, checkpoint: Path) -> dict[str, Any]:
    """Return the `mean` and `std` that come with a checkpoint, or nothing if timm's or ImageNet's must be used."""
    statistics = _statistics_beside(checkpoint)
    if not statistics and backbone.startswith(TRANSFORMERS):
        folder = local_folder(backbone)
        statistics = _statistics_in(folder) if folder else published_statistics(backbone.removeprefix(TRANSFORMERS))
    return statistics if len(statistics) == 2 else {}


def _statistics_beside(checkpoint: Path) -> dict[str, Any]:
    """Read the statistics next to a checkpoint, but only if it has a hub's file name. Other files may be unrelated."""
    file = weights_file(checkpoint)
    return _statistics_in(file.parent) if file.name in _ON_A_HUB else {}


def _statistics_in(folder: Path) -> dict[str, Any]:
    """Read the statistics from the config files that transformers or timm publishes with a model."""
    for name, section, prefix in [
        ("preprocessor_config.json", "", "image_"),
        ("processor_config.json", "image_processor", "image_"),
        ("config.json", "pretrained_cfg", ""),
    ]:
        if not (folder / name).is_file():
            continue
        try:
            content = json.loads((folder / name).read_bytes())
            settings = content.get(section, content)
            statistics = {key: settings.get(prefix + key) for key in ("mean", "std")}
        except (ValueError, AttributeError) as error:
            raise ChestlabError(f"{folder / name} is damaged, so the weights' normalisation is unknown.") from error
        if None not in statistics.values():
            return statistics
    return {}


def _same_decision(checkpoint: Path, classes: list[str]) -> dict[str, Tensor]:
    """Return the weights of the checkpoint's node that chooses between `classes`, or nothing if it has no such node."""
    file = weights_file(checkpoint)
    if not file.with_name(CARD).is_file() or read_backbone_card(file.parent):
        return {}
    choices = [node.choices for node in read_card(file.parent).target.tree.decisions]
    if classes not in choices:
        return {}
    prefix = f"decisions.{choices.index(classes)}.network."
    return {key.removeprefix(prefix): value for key, value in read_checkpoint(file).items() if key.startswith(prefix)}
