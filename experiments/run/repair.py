"""Finding the files of a run that are missing or damaged, so that the same command can write them again."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path

import safetensors

from chestlab.errors import ChestlabError
from chestlab.experiments.config.backbone_card import read_backbone_card
from chestlab.experiments.evaluation.mask_scoring import read_scores
from chestlab.experiments.evaluation.pooling import read_predictions
from chestlab.experiments.metrics.pretraining import PretrainingResults
from chestlab.experiments.model.card import holds_segmenter, read_card
from chestlab.experiments.model.segmenter import SegmenterModel
from chestlab.experiments.store.folder import WEIGHTS, RunFolder
from chestlab.experiments.store.migrations import has_hash_of_weights
from chestlab.experiments.store.trained_on import Seen
from chestlab.ownership import LEDGER, foreign, make_way, remember
from chestlab.storage import file_hash, write_file

# The files of one entry are written together.
RESULTS = {
    "model": (f"model/{WEIGHTS}", "model/model.json"),
    "trained_on": ("trained_on.npy", "trained_on.json"),
    "predictions": ("predictions.csv",),
    "report": ("report.html",),
    "metrics": ("metrics.json",),
}


def result_files(folder: RunFolder, results: Iterable[str] = RESULTS) -> list[Path]:
    """Return the paths in `folder` of the files of `results`, which are keys of `RESULTS`."""
    return [folder / name for result in results for name in RESULTS[result]]


def missing_results(folder: RunFolder) -> list[str]:
    """Return the keys of `RESULTS` whose files in `folder` are missing or unreadable.

    A user's additions are allowed.
    """
    checks: dict[str, Callable[[], object]] = {
        "model": lambda: _model_is_whole(folder),
        "trained_on": lambda: Seen.as_recorded(folder),
        "predictions": lambda: len(read_predictions(folder)),
        "report": lambda: b"</html>" in (folder / "report.html").read_bytes(),
        "metrics": folder.results,
    }
    if _passes(lambda: holds_segmenter(folder.path)):
        checks["model"] = lambda: (
            SegmenterModel.load(folder.path) and not foreign(result_files(folder, ["model"]), folder.path)
        )
        checks["predictions"] = checks["metrics"] = lambda: read_scores(folder.path)
    elif _passes(lambda: read_backbone_card(folder.path)):
        checks["model"] = lambda: (
            _opens(folder / "model" / WEIGHTS) and not foreign(result_files(folder, ["model"]), folder.path)
        )
        checks["predictions"] = (folder / "predictions.csv").is_file
        checks["metrics"] = lambda: PretrainingResults.read(folder / "metrics.json")
    return [result for result, check in checks.items() if not _passes(check)]


def write_missing(folder: RunFolder, writers: dict[str, Callable[[], None]], missing: list[str]) -> None:
    """Call the function in `writers` for each `missing` result, and record the files that it wrote in `folder`."""
    for result in missing:
        make_way(files := result_files(folder, [result]), folder.path)
        writers[result]()
        remember(*files, root=folder.path)


def write_own(folder: RunFolder, files: Mapping[str, bytes]) -> None:
    """Write `files` by their paths in `folder`, in order. One that the user has changed is renamed first."""
    for name, content in files.items():
        make_way([folder / name], folder.path)
        write_file(folder / name, content)
        remember(folder / name, root=folder.path)


def output_hashes(stage: Path) -> dict[str, str]:
    """Return the hash of each safetensors file in the folder `stage`, by its name."""
    return {file.name: file_hash(file) for file in sorted(stage.glob("*.safetensors"))}


def is_intact(folder: RunFolder, name: str) -> bool:
    """Return whether the output of the finished step `name` in `folder` is unchanged.

    Format 1 recorded no hashes, so its files only have to open.
    """
    if (recorded := folder.done(name).get("files")) is not None:
        return recorded.items() <= output_hashes(folder.stage(name)).items()
    files = list(folder.stage(name).glob("*.safetensors"))
    return bool(files) and all(_passes(partial(_opens, file)) for file in files)


def _model_is_whole(folder: RunFolder) -> bool:
    weights = folder / "model" / WEIGHTS
    has_hash = has_hash_of_weights(read_card(weights.parent).format) and (folder / LEDGER).is_file()
    return _opens(weights) and not (has_hash and foreign([weights], folder.path))


def _opens(path: Path) -> bool:
    with safetensors.safe_open(path, "numpy"):  # it checks the header against the file's length
        return True


def _passes(check: Callable[[], object]) -> bool:
    try:
        return bool(check())
    except (ChestlabError, FileNotFoundError, safetensors.SafetensorError):
        return False
