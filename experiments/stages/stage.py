"""`Stage`, where a user's own stage imports it from. It is part of a run's settings, so `config` defines it."""

from chestlab.experiments.config.stage import Stage

__all__ = ["Stage"]
