"""An `Evaluator` for each kind of `Target`, by its `kind`."""

from typing import Any

from chestlab.experiments.evaluation.evaluator import Evaluator
from chestlab.experiments.evaluation.evaluators.classes import ClassEvaluator
from chestlab.experiments.evaluation.evaluators.findings import FindingEvaluator
from chestlab.experiments.evaluation.evaluators.number import NumberEvaluator

EVALUATORS: dict[str, Evaluator[Any]] = {one.kind: one() for one in (ClassEvaluator, FindingEvaluator, NumberEvaluator)}
