"""The settings that a search varies, and the values that each may take."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from pydantic import PositiveFloat, model_validator

from chestlab.datamodules.readers import Preprocessing
from chestlab.errors import ChestlabError
from chestlab.experiments.config.documents import read_document
from chestlab.experiments.config.schema import RunConfig
from chestlab.settings import Settings
from chestlab.validation import validate

Values = dict[str, Any]  # by dotted key

_SHIPPED = Path(__file__).parents[1] / "spaces"
_MOST_CHOICES = 200
# Any other setting changes which images are scored or what the score means, or is no part of the model.
_SEARCHABLE = (
    *("stages", "network", "lungs", "tree", "balance", "balance_sites", "callbacks"),
    *("evaluation.mirror", "evaluation.rule", "evaluation.sensitivity"),
    *(f"data.{name}" for name in Preprocessing.model_fields),
)
_FORMS = "a list of values, such as [2, 4, 8], or a range, such as {min: 1.0e-5, max: 1.0e-3, log: true}"


class _Bounds(Settings):
    min: int | float
    max: int | float
    log: bool = False
    step: PositiveFloat | None = None

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if self.min >= self.max:
            raise ValueError("min must be below max")
        if self.log and (self.min <= 0 or self.step):
            raise ValueError("with log, min must be above 0, and there is no step")
        return self


@dataclass(frozen=True)
class Choices:
    """A setting that takes one of some `values`. Optuna sees their positions, as a value may be a list or a group."""

    values: list[Any]

    @property
    def distribution(self) -> BaseDistribution:
        """What Optuna draws from."""
        return CategoricalDistribution([str(position) for position in range(len(self.values))])

    def value_of(self, drawn: str) -> Any:
        """Return the setting's value for what Optuna has `drawn`."""
        return self.values[int(drawn)]

    def as_drawn(self, value: Any) -> str | None:
        """Return what Optuna would have drawn for `value`, or None if that is not among the choices."""
        return str(self.values.index(value)) if value in self.values else None


@dataclass(frozen=True)
class Range:
    """A setting that takes a number from a range."""

    distribution: FloatDistribution | IntDistribution

    def value_of(self, drawn: float) -> float:
        """Return what Optuna has `drawn`, without digits that make no difference, so that it is easy to type."""
        low, high, step = self.distribution.low, self.distribution.high, self.distribution.step
        if isinstance(self.distribution, IntDistribution):
            return int(drawn)
        is_narrow = high - low < 0.1 * max(abs(low), abs(high))  # such as a momentum from 0.99 to 0.9999
        return min(max(float(f"{drawn:.{10 if step else 6 if is_narrow else 3}g}"), low), high)

    def as_drawn(self, value: Any) -> float | None:
        """Return `value`, or None if it could not have been drawn."""
        if not isinstance(value, int | float) or not self.distribution.low <= value <= self.distribution.high:
            return None
        steps = (value - self.distribution.low) / self.distribution.step if self.distribution.step else 0
        return value if abs(steps - round(steps)) < 1e-9 else None


Space = dict[str, Choices | Range]


def shipped_space(recipes: Iterable[str], config: RunConfig, fixed: Iterable[str]) -> dict[str, Any]:
    """Return the entries of the built-in space for a recipe.

    Args:
        recipes: The name of the recipe, and then those of the recipes that it extends. The first with a space counts.
        config: The run's settings. Entries for a stage that they do not have are left out.
        fixed: The dotted keys that the user has set, which are left out too.

    Raises:
        ChestlabError: If there is no such space, or nothing is left of it.
    """
    files = (_SHIPPED / f"{name.removesuffix('-paper')}.yaml" for name in recipes)
    entries = next((read_document(file) for file in files if file.is_file()), {})
    if config.data.target == "number":
        entries = {key.replace(".alpha", ".number_alpha"): entry for key, entry in entries.items()}
    settings, fixed = config.model_dump(), set(fixed)
    entries = {key: one for key, one in entries.items() if key not in fixed and value_in(settings, key, ...) is not ...}
    if not entries:
        raise ChestlabError(
            f"There is nothing to search in {config.recipe}: it has no built-in space, or the options fix all of it. "
            f"Give --space with a YAML file, in which each dotted key has {_FORMS}."
        )
    return entries


def parse_space(entries: Mapping[str, Any], load: Callable[[Values], RunConfig]) -> Space:
    """Check the `entries` of a space, by dotted key. `load` returns the run's settings with some values changed.

    Raises:
        ChestlabError: If an entry is malformed, its setting may not be searched, or refuses one of its values.
    """
    if not entries:
        raise ChestlabError(f"The space is empty. Give each dotted key {_FORMS}.")
    space: Space = {}
    for key, entry in entries.items():
        if isinstance(entry, Mapping) and list(entry) == ["values"]:  # as in a W&B sweep
            entry = entry["values"]
        if isinstance(entry, list | tuple) and 0 < len(entry) <= _MOST_CHOICES:
            _check(key, entry, load)
            space[key] = Choices(list(entry))
        elif isinstance(entry, Mapping) and {"min", "max"} & set(entry):
            bounds = validate(_Bounds, entry, f"the space's {key}")
            _check(key, [bounds.min, bounds.max], load)
            space[key] = _range(key, bounds, load)
        else:
            raise ChestlabError(f"In a space, each dotted key has {_FORMS}. {key} has neither.")
    return space


def value_in(settings: Any, key: str, missing: Any = None) -> Any:
    """Return the value at the dotted `key` of the nested `settings`, or `missing` if there is none."""
    for part in key.split("."):
        if not isinstance(settings, Mapping) or part not in settings:
            return missing
        settings = settings[part]
    return settings


def _check(key: str, values: Iterable[Any], load: Callable[[Values], RunConfig]) -> None:
    for value in values:
        try:
            load({key: value})
        except ChestlabError as error:
            raise ChestlabError(f"The space gives {key} the value {value}, which cannot be used. {error}") from None
    if not any(f"{key}.".startswith(f"{allowed}.") for allowed in _SEARCHABLE):
        raise ChestlabError(
            f"{key} cannot be searched, because all trials must be scored on the same images in the same way. "
            f"A space takes the settings under {', '.join(_SEARCHABLE)}."
        )


def _range(key: str, bounds: _Bounds, load: Callable[[Values], RunConfig]) -> Range:
    """The setting says whether it is a whole number, as the ends of `{min: 0, max: 1}` do not."""
    is_whole = isinstance(bounds.min, int) and isinstance(bounds.max, int) and (bounds.step or 1) % 1 == 0
    if is_whole and "init_args" not in key:  # a user's class takes anything, so there the ends decide
        try:
            load({key: bounds.min + 0.5})
            is_whole = False
        except ChestlabError:
            pass
    if is_whole:
        return Range(IntDistribution(int(bounds.min), int(bounds.max), bounds.log, int(bounds.step or 1)))
    return Range(FloatDistribution(bounds.min, bounds.max, bounds.log, bounds.step))
