"""The public import path of `Stage`. The class is defined in `config`, because stages are part of the settings."""

from chestlab.experiments.config.stage import Stage

__all__ = ["Stage"]
