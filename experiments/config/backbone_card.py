"""The model.json of a pretrained backbone, and the settings that a run inherits when it starts from one."""

from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveInt

from chestlab.datamodules.batch import Task
from chestlab.datamodules.readers import Preprocessing
from chestlab.lightning_modules.networks.blueprint import Shape
from chestlab.lightning_modules.networks.lung_view import Framing
from chestlab.lightning_modules.networks.sources import RANET, users_class
from chestlab.settings import Settings
from chestlab.storage import FORMAT, read_versioned_json
from chestlab.validation import validate

_TAKEN_OVER = {"view", "blocks", "spread", "ignore_black", "lesion_output"}
# Features that were learnt from labels hold disease in a few strong directions. A stronger penalty keeps a head to
# those, and away from the many weak ones that fit only its own hospital. See docs/evidence/pretraining.md.
_PENALTY_FACTOR = 10


class BackboneCard(Settings):
    """The description of a pretrained backbone that its run stores in model.json."""

    format: int = FORMAT
    product: Literal["backbone"] = "backbone"
    recipe: str
    network: Shape
    image_size: PositiveInt  # of the network's input
    preprocessing: Preprocessing  # of the images before their lungs were cut out
    framing: Framing | None  # None if it saw whole images
    segmenter_size: PositiveInt | None
    tasks: list[Task]
    sites: list[str]  # the sites whose images it was trained on
    synthetic: bool


def read_backbone_card(run: Path) -> BackboneCard | None:
    """Return the card in a run folder or its `model` folder, or None if that holds no pretrained backbone.

    Raises:
        ChestlabError: If the card is damaged, or from a later version.
    """
    file = next((one for one in (run / "model.json", run / "model" / "model.json") if one.is_file()), None)
    content = read_versioned_json(file) if file else {}
    return validate(BackboneCard, content, str(file)) if content.get("product") == "backbone" else None


def settings_from_checkpoint(settings: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that come with a pretrained backbone, so that it sees images as it did in pretraining.

    If it learnt from labels, they also give a linear head a stronger penalty.

    Args:
        settings: All settings of the run, nested and not yet validated.
        own: Those among them that the user gave. They override the result, which overrides a built-in recipe.

    Returns:
        Nested settings. They are empty unless `network.checkpoint` is the folder of a pretraining run.
    """
    checkpoint = _section(settings, "network").get("checkpoint")
    card = read_backbone_card(Path(checkpoint).expanduser()) if isinstance(checkpoint, str | Path) else None
    if card is None:
        return {}
    network = card.network.model_dump(include=_TAKEN_OVER)
    (source,) = card.network.backbones
    # A stored file must not make a run import a class, so a user-defined backbone has to be named again.
    if not users_class(source) and _section(settings, "network").get("backbones") != [f"{RANET}{source}"]:
        network |= card.network.model_dump(include={"backbones"})
    taken: dict[str, Any] = {"network": network, "data": {"image_size": card.image_size}}
    taken["stages"] = _with_stronger_penalties(_section(settings, "stages")) if card.tasks else {}
    if card.framing and own.get("lungs", "mask") not in ("off", False, None):
        taken["lungs"], taken["data"]["masks"] = card.framing.mode, checkpoint
        if card.framing.standardise:
            taken["stages"]["lungs"] = {"kind": "segmenter", "standardise": True}
    return taken


def _with_stronger_penalties(stages: dict[str, Any]) -> dict[str, Any]:
    """Return a higher `alpha` for each linear head among `stages` that has a fixed one."""
    linear = {name: head for name in stages if (head := _section(stages, name)).get("classifier") == "linear"}
    return {
        name: {"alpha": _PENALTY_FACTOR * head["alpha"]}
        for name, head in linear.items()
        if isinstance(head.get("alpha"), int | float)
    }


def _section(settings: dict[str, Any], name: str) -> dict[str, Any]:
    """Return a group of settings. One that is not a mapping counts as empty here, and fails validation later."""
    section = settings.get(name)
    return section if isinstance(section, dict) else {}
