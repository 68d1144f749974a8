"""From each node's decision to one answer."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from chestlab.lightning_modules.class_tree import Node


class Hierarchy(nn.Module):
    """Combines the decisions of a tree's nodes into class probabilities and a prediction.

    A class's probability is the product along its path. The prediction follows the best choice from the root down,
    as in the paper, so it need not be the most probable class.

    Args:
        tree: The root of the hierarchy.
        classes: Its leaves, in the order of the output's columns.
    """

    on_path: Tensor

    def __init__(self, tree: Node, classes: Sequence[str]) -> None:
        super().__init__()
        on_path = [[name in child.leaves for name in classes] for node in tree.decisions for child in node.children]
        self.register_buffer("on_path", torch.tensor(on_path), persistent=False)  # (choices of all nodes, classes)

    def forward(self, logits: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Return probabilities (B, classes) and class numbers (B,), from logits (B, choices) for each decision."""
        log_p = torch.cat([one.log_softmax(dim=1) for one in logits], dim=1)
        passed_over = torch.cat(
            [torch.arange(one.shape[1], device=one.device) != one.argmax(dim=1, keepdim=True) for one in logits], dim=1
        )
        probabilities = torch.where(self.on_path, log_p[:, :, None], 0).sum(dim=1).exp()
        return probabilities, (passed_over[:, :, None] & self.on_path).float().sum(dim=1).argmin(dim=1)
