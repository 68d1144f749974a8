"""Generating docs/reference/settings.md from the settings classes, for `make reference`."""

import json
from collections.abc import Iterator

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from chestlab.experiments.config.schema import RunConfig
from chestlab.experiments.config.stage import known_kinds
from chestlab.settings import Settings

_INTRODUCTION = """# Settings

Every setting, with the default that applies where the recipe gives none. `chestlab run RECIPE --print-config` shows a
recipe's values, and [the guide](../guides/training.md#changing-a-setting) says how to change them.
`make reference` writes this page.
"""


def settings_page() -> str:
    """Return a Markdown page with every setting, its default and its description.

    Raises:
        ValueError: If a setting has no description.
    """
    kinds = {kind: stage for kind, stage in sorted(known_kinds().items()) if stage.__module__.startswith("chestlab.")}
    of_stages: dict[tuple[str, str], dict[str, list[str]]] = {}
    for kind, stage in kinds.items():
        for key, default, meaning in _rows(stage):
            of_stages.setdefault((key, meaning), {}).setdefault(default, []).append(kind)
    run = [f"| `{key}` | {default} | {meaning} |" for key, default, meaning in _rows(RunConfig)]
    stages = []
    for (key, meaning), defaults in of_stages.items():
        by_kind = "; ".join(f"{default} ({', '.join(names)})" for default, names in defaults.items())
        stages.append(f"| `{key}` | {by_kind} | {meaning} |")
    rule = "| --- | --- | --- |"
    lines = [_INTRODUCTION, "## A run\n", "| Key | Default | Meaning |", rule, *run]
    lines += ["\n## A stage\n", f"Each key follows `stages.<name>.`, and `kind` is one of {', '.join(kinds)}.\n"]
    return "\n".join([*lines, "| Key | Default (kinds) | Meaning |", rule, *stages, ""])


def _rows(group: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, str, str]]:
    for name, field in group.model_fields.items():
        if isinstance(field.default, Settings):
            yield from _rows(type(field.default), f"{prefix}{name}.")
        elif not field.is_required():
            yield prefix + name, f"`{json.dumps(field.default)}`", _meaning(group, name, field)


def _meaning(group: type[BaseModel], name: str, field: FieldInfo) -> str:
    """Return a setting's description, limits and choices. A subclass that only changes a default inherits the text."""
    fields = (getattr(base, "model_fields", {}).get(name) for base in group.__mro__ if base is not BaseModel)
    meaning = next((one.description for one in fields if one and one.description), None)
    if meaning is None:
        raise ValueError(f"{group.__name__}.{name} needs a description.")
    choices = [choice for choice in getattr(field.annotation, "__args__", ()) if isinstance(choice, str)]
    limits = (getattr(rule, "le", None) or getattr(rule, "max_length", None) for rule in field.metadata)
    meaning += "".join(f". At most {limit:,}" for limit in limits if limit and limit > 1)
    if choices:
        meaning += f". One of {', '.join(f'`{choice}`' for choice in choices)}"
    return meaning


if __name__ == "__main__":
    print(settings_page(), end="")
