"""Changing some values of a group of settings."""

from collections.abc import Mapping
from typing import Any

from chestlab.experiments.config.nesting import merge
from chestlab.validation import S, validate


def override(settings: S, changes: Mapping[str, Any], where: str) -> S:
    return validate(type(settings), merge(settings.model_dump(), changes), where)
