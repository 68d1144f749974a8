"""Training with kernels that give the same result every time."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from chestlab.environment import environment
from chestlab.errors import ChestlabError

_WORKSPACE = "CUBLAS_WORKSPACE_CONFIG"  # without a fixed workspace, cuBLAS may sum in another order each time


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    """Allow only deterministic kernels within the block, and restore torch's setting afterwards.

    Raises:
        ChestlabError: If an operation within the block has no such kernel on its device.
    """
    before = torch.get_deterministic_debug_mode()
    torch.set_deterministic_debug_mode("error")
    try:
        with environment({_WORKSPACE: os.environ.get(_WORKSPACE, ":4096:8")}):
            yield
    except RuntimeError as error:
        if found := re.match(r"(.+?) does not have a deterministic implementation", str(error)):
            raise ChestlabError(
                f"hardware.deterministic is set, but training needs {found[1]}, which has no deterministic kernel "
                "on this device. Choose another network, or leave the setting out."
            ) from None
        raise
    finally:
        torch.set_deterministic_debug_mode(before)
