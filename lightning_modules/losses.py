"""The hierarchical paper's loss, the loss for several findings, and losses as plain data."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def penalized_cross_entropy(logits: Tensor, target: Tensor, penalty: float = 1.0) -> Tensor:
    """The batch mean of `-log p_true + penalty * (max_j p_j - p_true)`; the second term is 0 on a correct sample.

    `logits` is (B, classes). `target` is (B,), or soft labels (B, classes), which weigh the loss of each class.
    It is computed in at least float32, whatever the precision of training.
    """
    log_p = logits.to(torch.promote_types(logits.dtype, torch.float32)).log_softmax(dim=1)
    if target.ndim == 2:
        of_each_class = -log_p + penalty * (log_p.amax(dim=1, keepdim=True).exp() - log_p.exp())
        return (target * of_each_class).sum(dim=1).mean()
    log_p_true = log_p.gather(1, target[:, None]).squeeze(1)
    return (-log_p_true + penalty * (log_p.amax(dim=1).exp() - log_p_true.exp())).mean()


def findings_cross_entropy(logits: Tensor, target: Tensor, weights: list[float] | None = None) -> Tensor:
    """The mean over the known ones of `target` (B, findings), which is 1, 0, or -1 for unknown.

    `weights` has, for each finding, how much more its presence counts than its absence.
    """
    logits, known = logits.float(), target >= 0
    present = None if weights is None else logits.new_tensor(weights)
    losses = F.binary_cross_entropy_with_logits(
        logits, target.clamp(min=0).float(), pos_weight=present, reduction="none"
    )
    return (losses * known).sum() / known.sum().clamp(min=1)


def is_binary(loss: Any) -> bool:
    """Whether `loss` is known to take each logit as a yes or no of its own."""
    functions = (findings_cross_entropy, F.binary_cross_entropy_with_logits, F.multilabel_soft_margin_loss)
    modules = (nn.BCEWithLogitsLoss, nn.MultiLabelSoftMarginLoss)
    return getattr(loss, "func", loss) in functions or isinstance(loss, modules)


def describe_loss(loss: Any) -> dict[str, Any] | None:
    """As plain data, for the cross-entropies. None for any other loss."""
    function, options = (loss.func, loss.keywords) if isinstance(loss, partial) and not loss.args else (loss, {})
    name = next((name for name, known in _LOSSES.items() if function is known), None)
    is_plain = all(isinstance(value, int | float | str | list | None) for value in options.values())
    return {"name": name, **options} if name and is_plain else None


def loss_from_description(description: dict[str, Any]) -> Callable[[Tensor, Tensor], Tensor]:
    options = dict(description)
    return partial(_LOSSES[options.pop("name")], **options)


_LOSSES: dict[str, Callable[..., Tensor]] = {
    "cross_entropy": F.cross_entropy,
    "findings_cross_entropy": findings_cross_entropy,
    "penalized_cross_entropy": penalized_cross_entropy,
}
