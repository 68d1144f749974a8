"""What a backbone learns from each set, and those labels as numbers."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from chestlab.datamodules.attributes import column_of
from chestlab.datamodules.batch import Task
from chestlab.datamodules.findings import UNKNOWN, truth_of
from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.layouts.numbers import parse_number
from chestlab.errors import ChestlabError

ANY_FINDING = "any finding"
_MOST_CLASSES = 100
_MOST_ODDS = 20  # a rare finding's images weigh at most this many times as much as the others


def find_tasks(train: ImageSet, columns: Sequence[str] = (), balance: bool = True) -> list[Task]:
    """List a task for each set's labels, and one for each of `columns` in each set that has it.

    Labels of different sets never share a task, so a network gains nothing by recognising the hospital.

    Args:
        train: The training images, joined from described sets. Those without labels have the label "".
        columns: Headings of the manifests. A column of numbers is regressed, and any other is classified.
        balance: Whether a task's classes, and a finding's presence and absence, weigh the same.

    Raises:
        ChestlabError: If no set has one of `columns`, or a column holds too many different texts.
    """
    tasks: list[Task] = []
    for one in train.table.sets:
        own = train.where(train.set_names == one.name)
        if one.table.findings:
            tasks += _findings_task(own, one.name, one.table.findings, balance)
        elif one.table.number:
            tasks += _number_task(own.rows["label"].astype(float), one.name, None, one.table.number)
        else:
            tasks += _classes_task(own.rows["label"], one.name, None, balance)
        for column in columns:
            cells = column_of(own, column, "stages.multitask.columns")
            numbers = _numbers(cells)
            if numbers.nunique() > 2 and numbers.notna().sum() > (cells != "").sum() / 2:
                tasks += _number_task(numbers, one.name, column, column)
            else:
                tasks += _classes_task(cells, one.name, column, balance)
    return tasks


def encode_labels(images: ImageSet, tasks: Sequence[Task]) -> np.ndarray:
    """Return float32 (images, outputs of all tasks), with NaN wherever the truth is not known.

    Classes are one-hot, findings are 0 or 1, and numbers are standardised.
    """
    blocks = []
    for task in tasks:
        cells = images.rows["label"] if task.column is None else column_of(images, task.column, "columns")
        block = _ENCODERS[task.kind](cells, task).astype(np.float32)
        block[((images.set_names != task.set) | (cells == "")).to_numpy()] = np.nan
        blocks.append(block)
    return np.concatenate(blocks, axis=1)


def _classes_task(cells: pd.Series, set_name: str, column: str | None, balance: bool) -> Iterator[Task]:
    """Yield the task of classifying `cells`, unless there are fewer than two classes."""
    counts = cells[cells != ""].value_counts().sort_index()
    if len(counts) > _MOST_CLASSES:
        raise ChestlabError(
            f"The {f'column {column}' if column else 'labels'} of the set {set_name} would make {len(counts)} classes, "
            f"and pretraining takes at most {_MOST_CLASSES}. Merge them with a map, or leave them out."
        )
    if len(counts) > 1:
        weights = (counts.mean() / counts).clip(upper=_MOST_ODDS).tolist() if balance else None
        yield Task(set=set_name, column=column, kind="classes", outputs=list(counts.index), weights=weights)


def _number_task(numbers: pd.Series, set_name: str, column: str | None, name: str) -> Iterator[Task]:
    """Yield the task of predicting `numbers`, unless they are all equal."""
    if numbers.nunique() > 1:
        yield Task(
            set=set_name, column=column, kind="number", outputs=[name], mean=numbers.mean(), deviation=numbers.std()
        )


def _numbers(cells: pd.Series) -> pd.Series:
    """NaN where a cell holds no number."""
    return cells.map({cell: parse_number(cell) for cell in cells.unique()}).astype(float)


def _findings_task(images: ImageSet, set_name: str, findings: list[str], balance: bool) -> Iterator[Task]:
    """Yield the task of predicting `findings`, unless no image of the set has a label."""
    task = Task(set=set_name, kind="findings", outputs=[*findings, ANY_FINDING])
    labels = images.rows["label"]
    if len(truth := _encode_findings(labels[labels != ""], task)):
        odds = (truth == 0).sum(axis=0) / (truth == 1).sum(axis=0).clip(min=1)
        yield task.model_copy(update={"weights": odds.clip(1 / _MOST_ODDS, _MOST_ODDS).tolist() if balance else None})


def _encode_classes(cells: pd.Series, task: Task) -> np.ndarray:
    one_hot = cells.to_numpy(object)[:, None] == np.array(task.outputs, object)
    return np.where(one_hot.any(axis=1, keepdims=True), one_hot, np.nan)  # a class that training never saw is unknown


def _encode_findings(cells: pd.Series, task: Task) -> np.ndarray:
    truth = truth_of(cells, task.outputs[:-1])
    any_finding = np.select([(truth == 1).any(axis=1), (truth == UNKNOWN).any(axis=1)], [1, UNKNOWN], 0)
    truth = np.column_stack([truth, any_finding])
    return np.where(truth == UNKNOWN, np.nan, truth)


def _encode_number(cells: pd.Series, task: Task) -> np.ndarray:
    return (_numbers(cells).to_numpy()[:, None] - task.mean) / task.deviation


_ENCODERS = {"classes": _encode_classes, "findings": _encode_findings, "number": _encode_number}
