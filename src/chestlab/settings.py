"""The base of every group of settings."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


class Settings(BaseModel):
    """Typed and immutable; an unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)


def as_list(value: Any) -> Any:
    """Text is split at its commas, and a single number or mapping is wrapped. Anything else is returned as it is."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",")]
    return [value] if isinstance(value, int | float | dict) else value


# On the command line a list may be typed as `a` or `a,b`, as well as `[a, b]`.
Listed = BeforeValidator(as_list)
Probability = Annotated[float, Field(ge=0, le=1)]
