"""The base of every group of settings."""

import json
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


class Settings(BaseModel):
    """A group of typed settings that cannot be changed once it is made. An unknown key is an error."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False)


def as_list(value: Any) -> Any:
    """Return `value` as a list: text is split at commas, and a number or dict is wrapped. Others are unchanged."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",")]
    return [value] if isinstance(value, int | float | dict) else value


def as_typed(value: Any) -> str:
    """Return a setting's `value` as it would be typed on the command line."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


# On the command line a list may be typed as `a` or `a,b`, as well as `[a, b]`.
Listed = BeforeValidator(as_list)
Probability = Annotated[float, Field(ge=0, le=1)]
