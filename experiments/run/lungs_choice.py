"""Resolving the `lungs` setting before images are decoded: whether a segmenter is available, and from which masks."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from chestlab.datamodules.downloads.store import downloaded_data, how_to_get
from chestlab.datamodules.image_set import load_images
from chestlab.datamodules.layouts.spreadsheet import heading_key
from chestlab.datamodules.masks.finding import find_masks
from chestlab.datamodules.masks.pairs import Modality, is_ct
from chestlab.datamodules.samples import SampleTable, class_key
from chestlab.datamodules.snapshot import Snapshot
from chestlab.errors import ChestlabError, Concern
from chestlab.experiments.config.schema import RunConfig
from chestlab.experiments.data.pretraining import pretraining_table
from chestlab.experiments.data.split import labelled_table

_MASK_SET = "covid-qu-ex"
GET_MASKS = f"Run `chestlab data {_MASK_SET}` once, and later runs learn to find the lungs from its masks."
WHOLE_IMAGES = Concern(
    "These X-rays have no lung masks to train on, so the model sees whole images, and may learn from markers and "
    f"borders. {GET_MASKS}"
)
DOWNLOADED_MASKS = (
    "These X-rays have no lung masks to train on, so the segmenter learns from those of the downloaded set "
    f"{_MASK_SET}. --mask-data names another set, and --lungs off uses whole images."
)
_FILES_JUDGED = 40


def settle_lungs(config: RunConfig, snapshot: Snapshot, ran_with: str | None = None) -> RunConfig:
    """Replace `lungs: auto` by `mask` where a segmenter can be had, and by `off` where it cannot.

    X-rays without masks get the downloaded COVID-QU-Ex as `data.masks`, if it is here.

    Args:
        config: The run's settings.
        snapshot: The snapshot through which the run will read its data.
        ran_with: The `lungs` setting of the run that is being resumed, which newly found masks must not change.

    Returns:
        The settings, with `lungs` and `data.masks` resolved.

    Raises:
        ChestlabError: If `mask` or `crop` is asked for and there is nothing to learn the lungs from.
    """
    data = config.data
    if config.lungs == "off" or (data.path is None and config.product != "backbone"):
        return config
    if data.masks and not data.masks.exists():
        raise ChestlabError(f"--mask-data {data.masks} does not exist.{how_to_get(data.masks)}")
    if config.lungs == "auto" and ran_with == "off" and not data.masks:
        return _with(config, "off")
    wanted = "mask" if config.lungs == "auto" else config.lungs
    if data.masks or config.product == "segmenter":
        return _with(config, wanted)
    modality: Modality = getattr(next(iter(config.stages.values())), "modality", "auto")  # the segmenter comes first
    try:
        is_pretraining = data.path is None or config.product == "backbone"
        table = (
            pretraining_table(config, snapshot) if is_pretraining else labelled_table(data.path or [], config, snapshot)
        )
    except ChestlabError:
        if ran_with is None:
            raise
        return _with(config, wanted)  # a stored run may read its data in an older way, and else reports the fault
    if _teaches_a_segmenter(table, config, modality, snapshot):
        return _with(config, wanted)
    if downloaded := downloaded_data(_MASK_SET):
        return _with(config, wanted, downloaded)
    if config.lungs == "auto":
        return _with(config, "off")
    raise ChestlabError(
        f"No lung masks were found for {table.name}, and its images do not look like CT, whose lungs can be found "
        f"without masks. Give --mask-data with a set that has masks or with a run of `lungs`. {GET_MASKS} "
        "If the images are CT: --stages.lungs.modality ct"
    )


def lungs_notice(asked: RunConfig, settled: RunConfig) -> str | None:
    """Return the message that explains how `settle_lungs` turned the settings `asked` into `settled`, if any."""
    if (asked.lungs, settled.lungs) == ("auto", "off"):
        return WHOLE_IMAGES
    return DOWNLOADED_MASKS if settled.data.masks != asked.data.masks else None


def _teaches_a_segmenter(table: SampleTable, config: RunConfig, modality: Modality, snapshot: Snapshot) -> bool:
    def some_look_like_ct() -> bool:
        some = replace(table, samples=table.samples[:: len(table.samples) // _FILES_JUDGED + 1])
        images = load_images(some, config.preprocessing, config.data.cache, allow_unreadable=True)
        return not len(images) or is_ct(images, modality)  # where none can be read, the run will say why

    name = ["looks like CT", str(config.data.path), config.data.selection.model_dump(mode="json"), modality]
    if masks := find_masks(table):
        return config.lungs != "auto" or not _would_be_left_out(table, set(masks), config.leave_out)
    return snapshot.once(name, some_look_like_ct)


def _would_be_left_out(table: SampleTable, with_masks: set[str], column: str | None) -> bool:
    """Whether one fold would test all the images that have masks, and so have none to learn from."""
    if column is None:
        return False
    key = heading_key(column)
    cells = next((cells for name, cells in table.attributes.items() if heading_key(name) == key), None)
    if cells is None:  # then it is the site
        cells = {sample.path: sample.source for sample in table.samples}
    return len({class_key(cells.get(path, "")) for path in with_masks} - {""}) == 1


def _with(config: RunConfig, lungs: str, masks: Path | None = None) -> RunConfig:
    settings: dict[str, Any] = config.model_dump() | {"lungs": lungs}
    settings["data"]["masks"] = masks or config.data.masks
    return RunConfig.model_validate(settings)
