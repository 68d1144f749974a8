"""A setting that is a length of time."""

import re
from typing import Annotated, Any

import pandas as pd
from pydantic import BeforeValidator, PositiveFloat


def _in_seconds(value: Any) -> Any:
    if not isinstance(value, str) or re.fullmatch(r"[\d.]+", value):
        return value
    return pd.Timedelta(re.sub(r"^(\d+):(?=\d+:\d+:\d+$)", r"\1 days ", value)).total_seconds()


# Seconds, which may be typed as `90min`, `2h` or `[DD:]HH:MM:SS`.
Duration = Annotated[PositiveFloat, BeforeValidator(_in_seconds)]
