"""The public import path of `RunFolder` and `WEIGHTS`, for users' own stages."""

from chestlab.experiments.store.folder import WEIGHTS, RunFolder

__all__ = ["WEIGHTS", "RunFolder"]
