"""Describing data sets, and reading several as one."""

from chestlab.datamodules.sets.description import DataSet, read_sets_file
from chestlab.datamodules.sets.locations import Data, as_paths, describe_sets, is_one_plain_set, places_of, root_of
from chestlab.datamodules.sets.reading import (
    find_sets,
    find_sets_to_audit,
    find_sets_to_pretrain_on,
    find_sets_to_train_on,
)

__all__ = [
    "Data",
    "DataSet",
    "as_paths",
    "describe_sets",
    "find_sets",
    "find_sets_to_audit",
    "find_sets_to_pretrain_on",
    "find_sets_to_train_on",
    "is_one_plain_set",
    "places_of",
    "read_sets_file",
    "root_of",
]
