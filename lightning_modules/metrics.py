"""The figures that a classifier logs. A metric gets log-probabilities (n, classes) and labels (n,).

With several findings, it gets probabilities and labels (n, findings), in which -1 is unknown.
"""

from collections.abc import Mapping
from copy import deepcopy

import torch
from torch import Tensor
from torchmetrics import Metric, MetricCollection
from torchmetrics.classification import MulticlassAccuracy, MulticlassRecall
from torchmetrics.functional.classification import binary_auroc
from torchmetrics.utilities import dim_zero_cat

Metrics = MetricCollection | Mapping[str, Metric]


class BalancedAccuracy(MulticlassRecall):
    """The mean recall of the classes that have samples, as in scikit-learn.

    torchmetrics' macro average also counts a class that is predicted but has no samples.
    """

    def compute(self) -> Tensor:
        hits, _, _, misses = self._final_state()
        return (hits / (hits + misses)).nanmean()


class LogOddsAUROC(Metric):
    """The mean one-against-rest AUC of the classes that have samples.

    It ranks by log odds, because the probabilities of huge logits would all tie at 0 or 1.
    """

    scores: list[Tensor]
    labels: list[Tensor]

    def __init__(self) -> None:
        super().__init__()
        self.add_state("scores", [], dist_reduce_fx="cat")
        self.add_state("labels", [], dist_reduce_fx="cat")

    def update(self, scores: Tensor, labels: Tensor) -> None:
        """Add log-probabilities (n, classes) and class numbers (n,)."""
        self.scores.append(scores)
        self.labels.append(labels)

    def compute(self) -> Tensor:
        scores, labels, areas = dim_zero_cat(self.scores), dim_zero_cat(self.labels), []
        for one in labels.unique():
            odds = scores[:, one] - scores.index_fill(1, one, -torch.inf).logsumexp(dim=1)
            ranks = odds.unique(return_inverse=True)[1].double()
            areas.append(binary_auroc(ranks / len(ranks), labels == one))
        return torch.stack(areas).mean()


def score(logits: Tensor, labels: Tensor, extra: Metrics) -> dict[str, float]:
    """Compute a classifier's metrics for a whole epoch, without communicating between ranks.

    Args:
        logits: (n, classes) or (n, findings).
        labels: Class numbers (n,), or findings (n, findings) in which -1 is unknown.
        extra: Further metrics by name. One with a value for each class gives `name_0`, `name_1` and so on.

    Returns:
        `accuracy`, `balanced_accuracy`, `auc` where two classes occur, and those of `extra`.
    """
    if labels.ndim == 2:
        labels = labels.round().long() if labels.is_floating_point() else labels
        return _mean_over_findings(logits, labels) | _computed(dict(extra.items()), logits.double().sigmoid(), labels)
    classes = logits.shape[1]
    metrics = {"accuracy": MulticlassAccuracy(classes, average="micro"), "balanced_accuracy": BalancedAccuracy(classes)}
    ranking = {"auc": LogOddsAUROC()} if len(labels.unique()) > 1 and logits.isfinite().all() else {}
    # Never in [0, 1] throughout, so torchmetrics cannot mistake them for probabilities.
    return _computed({**metrics, **ranking, **dict(extra.items())}, logits.double().log_softmax(dim=1), labels)


def _mean_over_findings(logits: Tensor, labels: Tensor) -> dict[str, float]:
    """Of those that are both present and absent somewhere, or if there are none, of all."""
    each = [
        score(torch.stack([torch.zeros_like(own), own], dim=1)[truth >= 0], truth[truth >= 0], {})
        for own, truth in zip(logits.T, labels.T, strict=True)
        if (truth >= 0).any()
    ]
    each = [one for one in each if "auc" in one] or each
    return {name: sum(one[name] for one in each) / len(each) for name in each[0]}


def _computed(metrics: Mapping[str, Metric], scores: Tensor, labels: Tensor) -> dict[str, float]:
    figures = dict[str, float]()
    for name, given in metrics.items():
        metric = deepcopy(given).cpu()
        metric.distributed_available_fn = lambda: False
        metric.reset()
        metric.update(scores, labels)
        values = metric.compute().flatten().tolist()
        figures |= {name: values[0]} if len(values) == 1 else {f"{name}_{i}": value for i, value in enumerate(values)}
    return figures
