"""The command line."""

from chestlab.experiments.cli.parser import main

__all__ = ["main"]
