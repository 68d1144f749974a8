"""The hierarchical paper's loss."""

import torch
from torch import Tensor


def penalized_cross_entropy(logits: Tensor, target: Tensor, penalty: float = 1.0) -> Tensor:
    """The batch mean of `-log p_true + penalty * (max_j p_j - p_true)`; the second term is 0 on a correct sample.

    `logits` is (B, classes) and `target` (B,). It is computed in at least float32, whatever the precision of training.
    """
    log_p = logits.to(torch.promote_types(logits.dtype, torch.float32)).log_softmax(dim=1)
    log_p_true = log_p.gather(1, target[:, None]).squeeze(1)
    return (-log_p_true + penalty * (log_p.amax(dim=1).exp() - log_p_true.exp())).mean()
