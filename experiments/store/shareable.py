"""The files that go with a model when it leaves the machine. They hold no image, file name or patient id."""

from pathlib import Path

import pandas as pd

from chestlab.experiments.metrics.stored import type_of_table
from chestlab.experiments.store.folder import SPLIT_COLUMNS, RunFolder
from chestlab.experiments.store.tables import read_csv, write_csv
from chestlab.experiments.store.trained_on import Seen
from chestlab.storage import read_versioned_json, write_json

# The entries of metrics.json that may go. Its sentences quote files and patients, and a subgroup may be one patient.
_SHARED = (
    *("format", "recipe", "split", "kept_together", "split_description", "synthetic", "fingerprint", "classes"),
    *("positive", "level", "rule", "left_out", "sites_left_out", "test", "groups", "intervals", "pooled", "confusion"),
    *("calibration", "operating_point", "findings", "folds", "val", "before"),
)


def write_shareable_record(run: RunFolder, out: Path) -> None:
    """Write into `out` what the model in `run` was trained on, with hashes in place of thumbnails and without ids."""
    Seen.read(run).as_hashes().write(RunFolder(out))


def write_shareable_results(run: RunFolder, out: Path) -> None:
    """Write into `out` what `compare` needs of the classifier in `run`: its figures, and its test predictions.

    A test image keeps its opaque id and its label. Its group becomes a number.
    """
    metrics = {key: value for key, value in read_versioned_json(run / "metrics.json").items() if key in _SHARED}
    for finding in metrics.get("findings", {}).values():
        finding.pop("by", None)
    write_json(out / "metrics.json", metrics | {"notices": []})

    table = read_csv(run / "predictions.csv")
    answers = pd.DataFrame(type_of_table(table).stored_answers(table)).columns
    shown = list(dict.fromkeys(["id", "label", "predicted", *answers, "unfamiliar", "fold"]))
    write_csv(out / "predictions.csv", table.filter(shown))
    tested = read_csv(run / "splits.csv", SPLIT_COLUMNS).query("split == 'test'")
    numbers = pd.factorize(tested["group"])[0]
    write_csv(out / "splits.csv", tested[SPLIT_COLUMNS].assign(path="", group=[f"group-{n}" for n in numbers]))
