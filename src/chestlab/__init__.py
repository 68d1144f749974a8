"""Classify chest CT and X-ray. For research, not diagnosis."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from chestlab.component import Component as Component
    from chestlab.errors import ChestlabError as ChestlabError
    from chestlab.experiments.api import adapt as adapt
    from chestlab.experiments.api import audit as audit
    from chestlab.experiments.api import compare as compare
    from chestlab.experiments.api import download as download
    from chestlab.experiments.api import evaluate as evaluate
    from chestlab.experiments.api import run as run
    from chestlab.experiments.api import study as study
    from chestlab.experiments.inference.predictor import Predictor as Predictor
    from chestlab.experiments.inference.saving import save_model as save_model

__version__ = "0.4.0"

# Imported on first use: torch takes seconds.
_MODULES = {
    **dict.fromkeys(["adapt", "audit", "compare", "download", "evaluate", "run", "study"], "experiments.api"),
    "ChestlabError": "errors",
    "Component": "component",
    "Predictor": "experiments.inference.predictor",
    "save_model": "experiments.inference.saving",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
