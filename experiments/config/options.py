"""Parsing command-line options of the form `--dotted.key VALUE`."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

from chestlab.errors import ChestlabError
from chestlab.experiments.config.nesting import given_twice, nest, unite
from chestlab.settings import as_list
from chestlab.yaml_files import parse_yaml

# The values of these keys are not parsed. YAML would cut a path at ` #`, and turn a project called 1.10 into a number.
_TEXT_KEYS = (
    *(
        "data.path",
        "data.unlabeled",
        "data.pretrain",
        "data.masks",
        "data.corrections",
        "data.cache",
        "data.columns.",
        "network.checkpoint",
    ),
    *("data.where.", "data.patient_pattern"),
    *("wandb.project", "wandb.entity", "wandb.group", "wandb.name", "wandb.artifact", "evaluation.positive"),
    *("hardware.slurm.partition", "hardware.slurm.account", "hardware.slurm.time"),
    *("leave_out", "split.leave_out", "tune.space", "tune.max_time"),
)

# Repeating one of these adds to its list. `network.backbones` is a list too, but a second entry changes the model.
_ADDING_KEYS = {
    *("data.classes", "data.white_levels", "evaluation.by", "callbacks", "loggers", "wandb.tags", "wandb.upload"),
    *("study.only", "study.seeds", "study.only_folds"),
}

# Repeating one of these also adds to its list, but its value is not split at commas, because a path may contain one.
SET_KEYS = ("data.path", "data.unlabeled", "data.pretrain")

SHORT_NAMES = {
    "data": "data.path",
    "unlabeled": "data.unlabeled",
    "pretrain_data": "data.pretrain",
    "mask_data": "data.masks",
    "corrections": "data.corrections",
    "lungs": "lungs",
    "profile": "profile",
    "split": "split.kind",
    "level": "level",
    "folds": "folds",
    "leave_out": "leave_out",
    "seed": "seed",
    "devices": "hardware.devices",
    "workers": "hardware.workers",
    "wandb": "wandb.project",
}


def by_dotted_key(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return `options` with short names, such as `data`, replaced by their dotted keys.

    A short name whose value is None is dropped. One whose value is a mapping keeps its name, as a group of settings.
    """
    return {
        name if isinstance(value, Mapping) else SHORT_NAMES.get(name, name): value
        for name, value in options.items()
        if value is not None or name not in SHORT_NAMES
    }


def parse_options(words: Sequence[str]) -> dict[str, Any]:
    """Parse command-line `words` into a mapping from dotted key to value. An option without a value is true.

    Raises:
        ChestlabError: If a word is not an option, or an option is repeated with values that cannot be combined.
    """
    options: dict[str, Any] = {}
    remaining = list(words)
    while remaining:
        word = remaining.pop(0)
        if not word.startswith("--"):
            raise ChestlabError(f"Unexpected '{word}'. Options look like --key VALUE; quote a value that has spaces.")
        key, equals, value = word[2:].partition("=")
        if not equals:
            value = remaining.pop(0) if remaining and not remaining[0].startswith("--") else "true"
        parsed = parse_value(key, value)
        options[key] = _combined(key, options[key], parsed) if key in options else parsed
    # `--a "{b: 1}"` and `--a.b 2` are one setting too.
    reduce(unite, (nest({key: value}) for key, value in options.items()), dict[str, Any]())
    return options


def _combined(key: str, first: Any, second: Any) -> Any:
    if first == second:
        return first
    if key in SET_KEYS and None not in (first, second):
        return [*(first if isinstance(first, list) else [first]), second]
    if key in _ADDING_KEYS or key.startswith("data.where."):
        earlier, later = as_list(first), as_list(second)
        if isinstance(earlier, list) and isinstance(later, list):
            return earlier + [item for item in later if str(item) not in map(str, earlier)]
    raise given_twice(f"--{key}", first, second)


def parse_value(key: str, text: str) -> Any:
    """Return the value that `text` gives the setting `key`. Paths and names stay text, and all else is YAML.

    Raises:
        ChestlabError: If the text is not valid YAML.
    """
    if text in ("null", "None"):  # a W&B agent writes the second
        return None
    return text if key.startswith(_TEXT_KEYS) else parse_yaml(text, f"--{key}")
