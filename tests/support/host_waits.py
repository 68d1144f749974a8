"""Counting the operations at which the host would wait for a GPU, on any device."""

from collections import Counter

import torch
from pytorch_lightning import Callback
from torch.utils._python_dispatch import TorchDispatchMode

# Reading a value, an output whose size depends on values, and a tensor of Python's numbers, which must be copied.
WAITS = {torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default, torch.ops.aten.lift_fresh.default}


class HostWaits(TorchDispatchMode, Callback):
    """Use it both as a context manager and as a callback. A step lasts until the next one begins."""

    def __init__(self):
        super().__init__()
        self.step, self.by_step = None, Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function in WAITS and self.step:
            self.by_step[self.step] += 1
        return function(*args, **(kwargs or {}))

    def on_train_batch_start(self, trainer, module, batch, index):
        self.step = index + 1 if index else None  # the first step sets the optimizer and the logged figures up

    def on_train_epoch_end(self, *_):
        self.step = None
