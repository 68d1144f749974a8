"""Describing data sets, and reading several as one."""

from chestlab.datamodules.sets.description import DataSet, read_sets_file

__all__ = ["DataSet", "read_sets_file"]
