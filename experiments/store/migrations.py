"""Reading the files of earlier formats. They are upgraded in memory, and never changed on disk."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from chestlab.datamodules.duplicates.scan_slices import SMALL_SIZE
from chestlab.datamodules.findings import NO_FINDING
from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.layouts import Columns, Selection, choose_classes, find_samples
from chestlab.datamodules.patients.ids import patient_key
from chestlab.datamodules.readers import Preprocessing
from chestlab.datamodules.samples import class_key
from chestlab.datamodules.scans import load_at_level
from chestlab.errors import ChestlabError
from chestlab.experiments.config.documents import read_document
from chestlab.experiments.config.nesting import flatten
from chestlab.experiments.store.tables import read_csv
from chestlab.ownership import LEDGER
from chestlab.storage import FORMAT, read_versioned_json

if TYPE_CHECKING:
    from torch.nn import Module

    from chestlab.experiments.config.schema import RunConfig
    from chestlab.experiments.stages.step import Step
    from chestlab.experiments.store.folder import RunFolder
    from chestlab.experiments.store.stored import StoredRun

# Format 1 put these into its stages' keys even when they were switched off. Never add to them.
FORMAT_1_SETTINGS = frozenset(
    """
    activation alpha augment backbone backbones batch_size blur bn_groups brightness class_weight classifier components
    contrast dropout epochs erase frozen gamma hidden horizontal_flip image_size images keep kind lr margin
    min_crop_area mirror momentum name noise optimizer outputs penalty pretrained queue_size reducer reference_batch
    rotation schedule slices_per_scan squeeze_excite standardise temperature vertical_flip view warmup weight_decay
    window_level window_width
    """.split()  # noqa: SIM905
)


def current_identity(record: dict[str, Any], run: Path) -> dict[str, Any]:
    """Return the identity in `record`, the contents of run.json in the folder `run`, in the current format."""
    if record["format"] > 1:
        return record["identity"]
    identity = record["identity"] | {"samples": None, "other_inputs": None, "level": "image", "scheme": ""}
    with suppress(FileNotFoundError, ChestlabError):
        metrics = read_versioned_json(run / "metrics.json")
        given = metrics["split_description"].startswith("given")
        return identity | {"kept_together": metrics["kept_together"], "given": given}
    return identity | {"kept_together": _kept_together(identity["settings"], run), "given": False}


def current_card(card: dict[str, Any]) -> dict[str, Any]:
    """Upgrade `card`, the contents of a model.json, to the current format in place, and return it.

    Format 1 stored where a network's initial weights came from. Before format 4, no margins were trimmed.
    """
    if card["format"] < 4 and isinstance(card.get("preprocessing"), dict):
        card["preprocessing"]["trim_margins"] = False
    if card.pop("are_findings", False):
        card["kind"] = "findings"
    if isinstance(card.get("split"), str):
        card.setdefault("random_split", card["split"].startswith("random"))
    if card["format"] == 1:
        for node in card.get("nodes", []):
            for name in ("pretrained", "checkpoint"):
                node.get("network", {}).pop(name, None)
    for node in card.get("nodes", []):
        node.pop("has_profile", None)  # a summary of the site, by which scores were once shifted without labels
        node.setdefault("timm_vit_only", card["format"] < 4)
    return card


def has_legacy_networks(run: "StoredRun | None") -> bool:
    """Return whether `run` began before 0.4.0, and so must go on building its networks as its finished stages did.

    There, `network.blocks` applied to timm's `VisionTransformer` alone, and a checkpoint's own normalisation was lost.
    """
    return run is not None and run.version in ("0.1.0", "0.2.0", "0.3.0")


def current_weights(weights: dict[str, Any], model: "Module", stored_format: int) -> dict[str, Any]:
    """Return `weights` of `stored_format` with what `model` also needs. Format 1 had no logit shift, so it is zero."""
    shifts = {key: value for key, value in model.state_dict().items() if key.endswith(".logit_shift")}
    return weights | shifts if stored_format == 1 else weights


def format_of(run: "RunFolder") -> int:
    """Return the format of the `run`, or the current format if the folder holds no run."""
    return run.record()["format"] if (run / "run.json").is_file() else FORMAT


def as_it_ran(config: "RunConfig", stored_format: int) -> "RunConfig":
    """Return `config` with the defaults switched off that did not exist yet in `stored_format`."""
    if stored_format < 2:
        config = config.model_copy(update={"balance": False})
    if stored_format < 4:
        patient_ids = config.data.patient_ids.replace("auto", "shared")
        changes = {"trim_margins": False, "majority": False, "patient_ids": patient_ids}
        config = config.model_copy(update={"data": config.data.model_copy(update=changes)})
        config = config.model_copy(update={"split": config.split.model_copy(update={"test_seed": None})})
        config = config.model_copy(update={"network": config.network.model_copy(update={"ignore_black": False})})
    return config


def selection_as_it_ran(selection: Selection, run: "StoredRun | None") -> Selection:
    """Return `selection`, changed to read findings if the stored `run` did.

    Before 0.4.0, a single label such as `COVID-19, ARDS` was enough to make a run one of several findings.
    """
    if run is None or run.version not in ("0.2.0", "0.3.0") or selection.findings is not None:
        return selection
    labels, chosen = set(run.rows["label"]), selection.classes or []
    # Where findings are chosen, no image need have two of them, but the others are kept as having none.
    kept_the_others = bool(chosen) and NO_FINDING in labels and class_key(NO_FINDING) not in map(class_key, chosen)
    had_findings = kept_the_others or any("|" in label for label in labels)
    return selection.model_copy(update={"findings": True}) if had_findings else selection


def may_have_trained_on_validation(run: "RunFolder") -> bool:
    """Return whether the weights of `run` may have been trained on its validation images.

    Before format 4, a run could validate on images that the run behind its weights or segmenter had trained on.
    """
    if format_of(run) >= 4:
        return False
    try:
        settings = flatten(read_document(run / "config.yaml"))
    except (ChestlabError, OSError):
        return True
    kinds = {run.done(name).get("kind") for name in run.record()["identity"]["steps"]}
    return "borrowed_segmenter" in kinds or any(settings[key] for key in settings if key.endswith("checkpoint"))


def scans_recorded_in_part(run: "RunFolder", series: set[str]) -> ImageSet | None:
    """Return all slices of the `series` that an older `run` trained on, or None if not needed or the data is gone.

    Before format 4, a run recorded only 8 slices of each scan.
    """
    if not series or format_of(run) >= 4:
        return None
    with suppress(ChestlabError, OSError):
        is_of_scans = run.record()["identity"].get("level") == "scan"
        if is_of_scans or read_csv(run / "splits.csv", ["id"])["id"].str.contains(r"s\d").any():
            data = read_document(run / "config.yaml")["data"]
            selection = Selection(**{key: data[key] for key in Selection.model_fields if key in data})
            reading = Preprocessing(**{key: data[key] for key in Preprocessing.model_fields if key in data})
            selection = selection.model_copy(update={"patient_ids": "shared"})
            table = choose_classes(find_samples(Path(data["path"]), **dict(selection)), selection.classes)
            scans = load_at_level(table, reading.model_copy(update={"image_size": SMALL_SIZE}), "scan")
            return scans.where(scans.single_images(1)[0].rows["series"].isin(series))
    return None


def site_in_name(fold_name: str, column: str) -> str:
    """Return the left-out value of `column` in a `fold_name`. Before format 4, only the name recorded it."""
    return fold_name.removeprefix(f"{column} ").removesuffix(" left out")


def has_hash_of_weights(model_format: int) -> bool:
    """Return whether a run of `model_format` recorded the hashes of its files. Format 1 did not."""
    return model_format > 1


def lists_its_patients(run: "RunFolder") -> bool:
    """Return whether `run` wrote trained_on.json. Format 1 did not, so `format_1_patients` is used instead."""
    return run.record()["format"] > 1


def is_format_1_study(folder: Path) -> bool:
    """Return whether `folder` is a study of format 1, which did not record whether the user edited its tables."""
    formats = (read_versioned_json(record)["format"] for record in folder.glob("*/*/run.json"))
    return not (folder / LEDGER).exists() and 1 in formats


def format_1_key(step: "Step") -> str:
    """Return the key that `step` had in format 1, which hashed the precision before `auto` was resolved."""
    return step.key_from(step.config.hardware.precision, [format_1_key(source) for source in step.inputs])


def format_1_stage(run: "RunFolder", step: "Step") -> str | None:
    """Return the name of the stage in a format-1 `run` that matches `step`, or None.

    It matches only if it and all its inputs were trained in the precision that `step` will use.
    """
    name = run.find_stage(format_1_key(step))
    is_alike = name and run.done(name).get("precision", step.precision) == step.precision
    return name if is_alike and all(format_1_stage(run, source) for source in step.inputs) else None


def format_1_patients(run: Path) -> set[str]:
    """Return the ids of the patients that a format-1 `run` trained or validated on.

    Format 1 named only one patient of each group and missed many ids, so the run's data is read too if it is still
    there.
    """
    rows = read_csv(run / "splits.csv", ["path", "group", "split"])
    rows = rows[rows["split"].isin(["train", "val"])]
    patients = {group for group in rows["group"] if not group.startswith(("img-", "scan-", "inferred-"))}
    with suppress(ChestlabError, OSError):
        data = read_document(run / "config.yaml")["data"]
        files = set(rows["path"].str.replace(r"#\d+$", "", regex=True))
        table = find_samples(data["path"], columns=Columns(**data["columns"]), classes=data["classes"])
        patients |= {sample.patient for sample in table.samples if sample.path in files}
    return set(map(patient_key, patients)) - {""}


def _kept_together(settings: dict[str, Any], run: Path) -> str:
    if settings["split.kind"] == "random":
        return "nothing"
    groups = read_csv(run / "splits.csv")["group"]
    if groups.str.startswith("inferred-").any():
        return "inferred patients"
    return "duplicates only" if groups.str.startswith("img-").any() else "patients"
