"""COVID-19 detection in chest CT and X-ray. For research, not diagnosis."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from chestlab.experiments.inference.predictor import Predictor as Predictor

__version__ = "0.2.0"


def __getattr__(name: str) -> Any:
    if name != "Predictor":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from chestlab.experiments.inference.predictor import Predictor  # not earlier: torch takes seconds to import

    return Predictor
