"""The files that go with a model when it leaves the machine. They hold no image, file name or patient id."""

from pathlib import Path
from typing import Any

import pandas as pd

from chestlab.experiments.metrics.stored import type_of_table
from chestlab.experiments.store.folder import SPLIT_COLUMNS, RunFolder
from chestlab.experiments.store.tables import read_csv, write_csv
from chestlab.experiments.store.trained_on import Seen
from chestlab.storage import read_versioned_json, write_json

# Notices quote files and patients, the verdict repeats notices, and a small subgroup may be named after its patient.
_SENTENCES, _SUBGROUPS = ("notices", "verdict"), ("by", "members")


def write_shareable_record(run: RunFolder, out: Path) -> None:
    """Write into `out` what the model in `run` was trained on, with hashes in place of thumbnails and without ids."""
    Seen.read(run).as_hashes().write(RunFolder(out))


def write_shareable_results(run: RunFolder, out: Path) -> None:
    """Write into `out` what `compare` needs of the classifier in `run`: its figures, and its test predictions.

    A test image keeps its opaque id and its label. Its group becomes a number.
    """
    metrics = _without_subgroups(read_versioned_json(run / "metrics.json"))
    metrics.update({name: [] for name in _SENTENCES})
    if "findings" in metrics:
        metrics["findings"] = {name: _without_subgroups(one) for name, one in metrics["findings"].items()}
    write_json(out / "metrics.json", metrics)

    table = read_csv(run / "predictions.csv")
    answers = pd.DataFrame(type_of_table(table).stored_answers(table)).columns
    shown = list(dict.fromkeys(["id", "label", "predicted", *answers, "unfamiliar", "fold"]))
    write_csv(out / "predictions.csv", table.filter(shown))
    tested = read_csv(run / "splits.csv", SPLIT_COLUMNS).query("split == 'test'")
    numbers = pd.factorize(tested["group"])[0]
    write_csv(out / "splits.csv", tested[SPLIT_COLUMNS].assign(path="", group=[f"group-{n}" for n in numbers]))


def _without_subgroups(block: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in block.items() if key not in _SUBGROUPS}
