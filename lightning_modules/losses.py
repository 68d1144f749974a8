"""The hierarchical paper's loss, the loss for several findings, and losses as plain data."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def penalized_cross_entropy(logits: Tensor, target: Tensor, penalty: float = 1.0) -> Tensor:
    """Return the batch mean of `-log p_true + penalty * (max_j p_j - p_true)`, in at least float32.

    Args:
        logits: (B, classes).
        target: Class numbers (B,), or soft labels (B, classes), which weight the loss of each class.
        penalty: The factor on the second term, which is 0 for a correct sample. With 0 this is plain cross-entropy.
    """
    log_p = logits.to(torch.promote_types(logits.dtype, torch.float32)).log_softmax(dim=1)
    if target.ndim == 2:
        of_each_class = -log_p + penalty * (log_p.amax(dim=1, keepdim=True).exp() - log_p.exp())
        return (target * of_each_class).sum(dim=1).mean()
    log_p_true = log_p.gather(1, target[:, None]).squeeze(1)
    return (-log_p_true + penalty * (log_p.amax(dim=1).exp() - log_p_true.exp())).mean()


def findings_cross_entropy(logits: Tensor, target: Tensor, weights: Tensor | list[float] | None = None) -> Tensor:
    """Return the mean binary cross-entropy over the labels that are known.

    Args:
        logits: (B, findings).
        target: (B, findings) of 1 for present, 0 for absent and -1 for unknown.
        weights: For each finding, how much more a positive label counts than a negative one.
    """
    logits, known = logits.float(), target >= 0
    present = None if weights is None else torch.as_tensor(weights, device=logits.device).float()
    losses = F.binary_cross_entropy_with_logits(
        logits, target.clamp(min=0).float(), pos_weight=present, reduction="none"
    )
    return (losses * known).sum() / known.sum().clamp(min=1)


def finding_weights(loss: Any) -> Tensor | None:
    """Return the `weights` that `loss` has if it is a `partial` of `findings_cross_entropy`, and otherwise None."""
    is_of_findings = isinstance(loss, partial) and loss.func is findings_cross_entropy
    weights = loss.keywords.get("weights") if is_of_findings else None
    return None if weights is None else torch.as_tensor(weights)


def is_binary(loss: Any) -> bool:
    """Return whether `loss` is one of the known losses that take each logit as a binary decision."""
    functions = (findings_cross_entropy, F.binary_cross_entropy_with_logits, F.multilabel_soft_margin_loss)
    modules = (nn.BCEWithLogitsLoss, nn.MultiLabelSoftMarginLoss)
    return getattr(loss, "func", loss) in functions or isinstance(loss, modules)


def describe_loss(loss: Any) -> dict[str, Any] | None:
    """Return one of the cross-entropies, or a `partial` of one, as plain data. For any other loss, return None."""
    function, options = (loss.func, loss.keywords) if isinstance(loss, partial) and not loss.args else (loss, {})
    name = next((name for name, known in _LOSSES.items() if function is known), None)
    is_plain = all(isinstance(value, int | float | str | list | None) for value in options.values())
    return {"name": name, **options} if name and is_plain else None


def loss_from_description(description: dict[str, Any]) -> Callable[[Tensor, Tensor], Tensor]:
    """Return the loss that `describe_loss` described."""
    options = dict(description)
    return partial(_LOSSES[options.pop("name")], **options)


_LOSSES: dict[str, Callable[..., Tensor]] = {
    "cross_entropy": F.cross_entropy,
    "findings_cross_entropy": findings_cross_entropy,
    "penalized_cross_entropy": penalized_cross_entropy,
}
