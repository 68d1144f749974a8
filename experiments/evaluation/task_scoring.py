"""Scoring the tasks of a pretrained network on their test images."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch

from chestlab.datamodules.batch import Task
from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.pretraining.tasks import encode_labels
from chestlab.experiments.metrics.pretraining import TaskScore
from chestlab.lightning_modules.multitask import by_task, score_task

_RESAMPLES = 200


def score_tasks(
    tasks: Sequence[Task], images: ImageSet, outputs: np.ndarray
) -> tuple[dict[str, TaskScore], pd.DataFrame]:
    """Score each task on the images that have a label for it.

    Args:
        tasks: The tasks, in the order of the outputs.
        images: The test set.
        outputs: The network's outputs, of shape (images, outputs of all tasks).

    Returns:
        The scores by task, and predictions.csv, in which an output is empty for the images of other sets.
    """
    scores, table = {}, images.rows[["id", "path", "group", "label"]].assign(set=images.set_names)
    labels = torch.from_numpy(encode_labels(images, tasks))
    for task, own, truth in by_task(tasks, torch.from_numpy(outputs), labels):
        known = (~truth.isnan()).any(dim=1).numpy()
        groups = images.rows["group"][known]
        scores[task.name] = _with_interval(task, own.numpy()[known], truth.numpy()[known], groups)
        names = [f"{task.name}: {name}" for name in task.outputs] if len(task.outputs) > 1 else [task.name]
        answers = pd.DataFrame(task.decode(own).numpy(), table.index, names)
        table = table.join(answers[table["set"] == task.set])
    return scores, table


def _with_interval(task: Task, outputs: np.ndarray, labels: np.ndarray, groups: pd.Series) -> TaskScore:
    """The percentile interval of a bootstrap over whole groups."""
    if np.isnan(value := score_task(task, outputs, labels)):
        return TaskScore(n=len(labels), metric=task.metric, value=None, interval=None)
    members, random = list(groups.groupby(groups).indices.values()), np.random.default_rng(0)
    draws = (
        np.concatenate([members[n] for n in drawn]) for drawn in random.choice(len(members), (_RESAMPLES, len(members)))
    )
    low, high = np.nanquantile([score_task(task, outputs[rows], labels[rows]) for rows in draws], [0.025, 0.975])
    # A few images that are all ranked right give the same score in every draw, which says nothing of its error.
    return TaskScore(n=len(labels), metric=task.metric, value=value, interval=(low, high) if low < high else None)
