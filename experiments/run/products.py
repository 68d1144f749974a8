"""What a run can make, and how each such product is finished and read back."""

from collections.abc import Callable
from typing import Any, NamedTuple

from chestlab.experiments.config.schema import ProductName
from chestlab.experiments.evaluation.mask_scoring import read_scores
from chestlab.experiments.metrics.pretraining import PretrainingResults
from chestlab.experiments.reporting.pretraining import pretraining_lines
from chestlab.experiments.reporting.summary import print_results
from chestlab.experiments.run.finish import finish
from chestlab.experiments.run.finish_backbone import finish_backbone
from chestlab.experiments.run.finish_segmenter import finish_segmenter
from chestlab.experiments.stages.context import Context
from chestlab.experiments.stages.plan import Plan
from chestlab.experiments.store.folder import RunFolder
from chestlab.terminal import say


class Product(NamedTuple):
    """How one kind of run ends once its stages are done."""

    finish: Callable[[Plan, Context, list[str]], None]  # scores the model, and writes the results named in the list
    results: Callable[[RunFolder], Any]  # reads metrics.json
    show: Callable[[Any], None]  # prints those results


PRODUCTS: dict[ProductName, Product] = {
    "classifier": Product(finish, RunFolder.results, print_results),
    "segmenter": Product(finish_segmenter, lambda folder: read_scores(folder.path)[0], print_results),
    "backbone": Product(
        finish_backbone,
        lambda folder: PretrainingResults.read(folder / "metrics.json"),
        lambda results: say("\n" + "\n".join(pretraining_lines(results))),
    ),
}
