"""The names of a run folder that a user's own stage needs."""

from chestlab.experiments.store.folder import WEIGHTS, RunFolder

__all__ = ["WEIGHTS", "RunFolder"]
