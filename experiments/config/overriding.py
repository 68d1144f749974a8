"""Changing some values of a group of settings."""

from collections.abc import Mapping
from typing import Any

from chestlab.experiments.config.nesting import merge
from chestlab.validation import S, validate


def override(settings: S, changes: Mapping[str, Any], where: str) -> S:
    """Return a validated copy of a group of settings, with some values changed.

    Args:
        settings: The group to copy.
        changes: The new values, nested.
        where: The dotted key of the changes, for error messages.

    Raises:
        ChestlabError: If a change is invalid.
    """
    return validate(type(settings), merge(settings.model_dump(), changes), where)
