"""Which of two variants learns faster."""

from collections.abc import Sequence

import numpy as np

from chestlab.experiments.metrics.intervals import margin_of_mean
from chestlab.experiments.store.folder import RunFolder

_TOLERANCE = 0.01
_LOWEST_LEVEL = 0.6  # with two classes, noise around chance reaches a lower one
_ROUNDING_VARIANCE = 1 / 6  # of a difference between two whole numbers; a few repeats can agree by chance

CONVERGENCE = ("epochs", "epochs_reference", "epochs_low", "epochs_high")
CONVERGENCE_NOTE = (
    "Epochs: how long each takes to come within a point of the lower of their two best validation balanced accuracies, "
    f"and the interval of the difference. Empty if that level is under {_LOWEST_LEVEL:.0%} in any run."
)


def epochs_to_converge(variant: Sequence[RunFolder], reference: Sequence[RunFolder]) -> dict[str, float]:
    """Compare how many epochs the repeats of `variant` and of `reference` need to reach the same accuracy.

    Returns:
        The `CONVERGENCE` columns, as means over the repeats and the nodes of the class tree. They are missing unless
        the two train different networks on the same data and tasks.
    """
    repeats = []
    for pair in zip(variant, reference, strict=True):
        ours, theirs = map(_classifier_keys, pair)
        if ours.keys() != theirs.keys() or ours == theirs or len({run.results().fingerprint for run in pair}) > 1:
            return {}
        nodes = [epochs_to_common_level(*(_validation_curve(run, stage) for run in pair)) for stage in ours]
        if not all(nodes):
            return {}
        repeats.append(np.mean(nodes, axis=0))
    epochs = np.transpose(repeats)
    differences = epochs[0] - epochs[1]
    margin = margin_of_mean(differences, _ROUNDING_VARIANCE) if len(repeats) > 1 else np.nan
    ends = differences.mean() - margin, differences.mean() + margin
    return dict(zip(CONVERGENCE, [*epochs.mean(axis=1), *ends], strict=True))


def epochs_to_common_level(*curves: np.ndarray) -> list[int]:
    """Return the epoch at which each of the validation `curves` reaches a level that all of them reach.

    The level is shared, because against its own best a network that stalls early would seem the fastest. The list is
    empty if one of them learns nothing.
    """
    level = min(curve.max() for curve in curves) - _TOLERANCE
    return [int(np.argmax(curve >= level)) + 1 for curve in curves] if level >= _LOWEST_LEVEL else []


def _classifier_keys(run: RunFolder) -> dict[str, str]:
    steps: dict[str, str] = run.record()["identity"]["steps"]
    return {name: key for name, key in steps.items() if run.done(name)["kind"] == "classifier"}


def _validation_curve(run: RunFolder, stage: str) -> np.ndarray:
    return np.nan_to_num(run.history(stage).get("val/balanced_accuracy", [0.0]))  # 0 where it was not validated
