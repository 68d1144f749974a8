"""The kinds of `Target`, and choosing the one for a set."""

from typing import Any

from chestlab.datamodules.image_set import ImageSet
from chestlab.experiments.model.target import Target
from chestlab.experiments.model.targets.classes import Classes
from chestlab.experiments.model.targets.findings import Findings
from chestlab.experiments.model.targets.number import Number

TARGETS: dict[str, type[Target]] = {one.kind: one for one in (Classes, Findings, Number)}


def target_for(images: ImageSet, tree: Any = None, positive: str | None = None) -> Target:
    """Return the target that learns the labels of `images`.

    Args:
        images: A labelled set.
        tree: A recipe's hierarchy of classes, if it has one.
        positive: The positive class. By default it is inferred from the names of the classes.

    Raises:
        ChestlabError: If the tree or the positive class does not fit the set's classes.
    """
    return TARGETS[images.table.label_kind.name].configured(images.classes, tree, positive)
