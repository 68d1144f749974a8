"""A `Presentation` for each kind of `Target`, by its `kind`."""

from typing import Any

from chestlab.experiments.reporting.presentation import Presentation
from chestlab.experiments.reporting.presentations.classes import ClassPresentation
from chestlab.experiments.reporting.presentations.findings import FindingPresentation
from chestlab.experiments.reporting.presentations.number import NumberPresentation

PRESENTATIONS: dict[str, Presentation[Any, Any]] = {
    one.kind: one() for one in (ClassPresentation, FindingPresentation, NumberPresentation)
}
