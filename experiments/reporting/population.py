"""Who was studied: the flow of images from those found to those tested, and who is in each split."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple, Self

import pandas as pd

from chestlab.datamodules.audit.columns import TableColumns
from chestlab.datamodules.corrections import with_correction_columns
from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.samples import SPLITS, WITHOUT_LABEL, natural_order
from chestlab.experiments.evaluation.assessment import members_of
from chestlab.experiments.metrics.verdict import FEWEST_IN_SUBGROUP


class FlowStep(NamedTuple):
    """A box of the flow: how many there are of `what`, and how many of those were `excluded` next, by reason."""

    size: int
    what: str
    excluded: dict[str, int]


class Population(NamedTuple):
    """The counts that a paper gives of its data.

    Attributes:
        steps: The flow, from the files that were found to the samples that were used.
        ends: Where those went: a row for each fold, or one without a name, and a column for each split that has any.
        members: A row for each thing that is counted, such as "Site north", and a column for each split.
        of_folds: The same with a column for each split of each fold. It is empty without folds.
        rare: The rows of `members` that describe so few patients that they could identify one.
    """

    steps: list[FlowStep]
    ends: pd.DataFrame
    members: pd.DataFrame
    of_folds: pd.DataFrame
    rare: list[str]

    @classmethod
    def of(
        cls, images: ImageSet, folds: Mapping[str, ImageSet], out_of_fold: bool, counted_as: str, why_unused: str
    ) -> Self:
        """Count a set.

        Args:
            images: All its samples, each with its split.
            folds: The same samples as each fold split them, by the fold's name.
            out_of_fold: Whether each fold tested a part of its own.
            counted_as: What to call a label, such as "Class".
            why_unused: The reason to give for samples with the split `unused`.
        """
        values = TableColumns(images).values.rename(columns=str.capitalize)
        ends = pd.DataFrame({name: one.rows["split"].value_counts() for name, one in (folds or {"": images}).items()})
        ends = ends.reindex([name for name in (*SPLITS, "unused") if name in ends.index]).fillna(0).astype(int).T
        of_folds = {
            f"{name}: {part}": counts
            for name, one in folds.items()
            for part, counts in _members(one, values, False, counted_as).items()
        }
        members, groups = _members(images, values, out_of_fold, counted_as), images.rows["group"].to_numpy()
        rare = [
            f"{column} {name}"
            for column, cells in values.items()
            for name, count in pd.Series(groups).groupby(cells.array, observed=True).nunique().items()
            if count < FEWEST_IN_SUBGROUP
        ]
        ends = ends if folds else ends.drop(columns="unused", errors="ignore")
        return cls(_steps(images, why_unused), ends, members, pd.DataFrame(of_folds, members.index), rare)

    def flow_table(self) -> pd.DataFrame:
        """Return the flow as a table with the columns `step`, `what` and `count`."""
        rows = []
        for step in self.steps:
            rows += [("kept", step.what, step.size), *(("excluded", *one) for one in step.excluded.items())]
        for fold, counts in self.ends.iterrows():
            rows += [(fold or "split", part, count) for part, count in counts.items()]
        return pd.DataFrame(rows, columns=["step", "what", "count"])


def _steps(images: ImageSet, why_unused: str) -> list[FlowStep]:
    table, rows = images.table, with_correction_columns(images.rows)
    sets = [one.table for one in table.sets] or [table]
    before = sum((Counter(one.excluded) for one in sets), Counter[str]())
    # Labels are chosen in several places, so those are counted as what is missing.
    before[WITHOUT_LABEL] += max(0, sum(one.listed for one in sets) - len(table.samples))
    found, read = len(table.samples) + before.total(), images.single_images()[0].rows["file"].nunique()
    before["unreadable or unusable files"] += len(table.samples) - read
    withdrawn = int(rows["withdrawn"].sum())
    after = Counter({"left out in review": withdrawn, why_unused: int((rows["split"] == "unused").sum()) - withdrawn})
    steps = [FlowStep(found, "files found", dict(+before))]
    if +after or len(rows) != read:
        steps.append(FlowStep(len(rows), f"{images.level}s read from {read:,} files", dict(+after)))
    return [*steps, FlowStep(len(rows) - after.total(), f"{images.level}s used", {})]


def _members(images: ImageSet, values: pd.DataFrame, out_of_fold: bool, counted_as: str) -> pd.DataFrame:
    rows, columns = images.rows, {}
    parts = members_of(rows, images.table.label_kind, out_of_fold)
    labels = sorted({name for part in parts.values() for name in part.by_class}, key=natural_order)
    for name, part in parts.items():
        counts = {f"{images.level.capitalize()}s": part.images, "Groups": part.groups, "Patients": part.patients}
        counts |= {f"{counted_as} {label}": part.by_class.get(label, 0) for label in labels}
        own = values.loc[rows["id"][rows["split"] == name.replace("never_tested", "train")]]
        for column, cells in own.items():
            counts |= {f"{column} {value}": count for value, count in cells.value_counts(sort=False).items()}
        columns[name.replace("_", " ")] = counts
    table = pd.DataFrame(columns)
    return table[table.any(axis=1)]
