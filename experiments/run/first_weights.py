"""The weights that a run starts from: published ones, a file, or an earlier run's."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import cast

from torch import Tensor, nn

from chestlab.errors import ChestlabError
from chestlab.experiments.config.network import NetworkSettings
from chestlab.experiments.inference.card import CARD, read_card
from chestlab.experiments.run.folder import WEIGHTS
from chestlab.lightning_modules.networks import Backbone, Network
from chestlab.lightning_modules.networks.sources import local_folder
from chestlab.lightning_modules.networks.transfer import load_backbone, load_weights, read_checkpoint
from chestlab.storage import file_hash, fingerprint

_IN_A_FOLDER = (f"model/{WEIGHTS}", WEIGHTS, "model.safetensors", "pytorch_model.bin")


def first_network(settings: NetworkSettings, image_size: int, classes: list[str], fresh: Sequence[int]) -> Network:
    """The backbones at the `fresh` positions get the weights that `settings` asks for. The others stay random."""
    checkpoints = settings.checkpoints
    published = [place for place in fresh if settings.pretrained and not checkpoints[place]]
    network = settings.build(image_size, len(classes), published)
    for place in fresh:
        if path := checkpoints[place]:
            weights = _same_decision(path, classes) or read_checkpoint(weights_file(path))
            twins_first = dict(sorted(weights.items(), key=lambda item: f"backbones.{place}." not in item[0]))
            load_backbone(cast(Backbone, network.backbones[place]), twins_first, path)
    if checkpoints[0] and (weights := _same_decision(checkpoints[0], classes)):
        with suppress(ChestlabError):  # of another shape, so they start anew
            layers = {name: getattr(network, name) for name in ("attention", "hidden", "output")}
            load_weights(nn.ModuleDict(layers), weights)
    return network


def weights_file(checkpoint: Path) -> Path:
    if checkpoint.is_file():
        return checkpoint
    if found := [checkpoint / name for name in _IN_A_FOLDER if (checkpoint / name).is_file()]:
        return found[0]
    problem = "holds no finished model and no file of weights" if checkpoint.exists() else "does not exist"
    raise ChestlabError(f"The checkpoint {checkpoint} {problem}.")


def weights_hash(settings: NetworkSettings) -> str | None:
    """Of the content of the local weights that `settings` names."""
    places = [*settings.checkpoints, *map(local_folder, settings.backbones)]
    hashes = {path: file_hash(weights_file(path)) for path in set(places) if path}
    return (
        fingerprint([path and hashes[path] for path in places])
        if any(places[1:])
        else next(iter(hashes.values()), None)
    )


def _same_decision(checkpoint: Path, classes: list[str]) -> dict[str, Tensor]:
    """If `checkpoint` is a model with a node that chooses between these classes: the weights of that node's network."""
    file = weights_file(checkpoint)
    if not file.with_name(CARD).is_file():
        return {}
    choices = [node.choices for node in read_card(file.parent).target.tree.decisions]
    if classes not in choices:
        return {}
    prefix = f"decisions.{choices.index(classes)}.network."
    return {key.removeprefix(prefix): value for key, value in read_checkpoint(file).items() if key.startswith(prefix)}
