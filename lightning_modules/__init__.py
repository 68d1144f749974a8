"""What one training step does. They work with any plain Lightning Trainer."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from chestlab.lightning_modules.classifier import Classifier as Classifier
    from chestlab.lightning_modules.losses import penalized_cross_entropy as penalized_cross_entropy
    from chestlab.lightning_modules.moco import MoCo as MoCo
    from chestlab.lightning_modules.moco import MoCoSettings as MoCoSettings
    from chestlab.lightning_modules.networks import Backbone as Backbone
    from chestlab.lightning_modules.networks import Network as Network
    from chestlab.lightning_modules.networks import RANet as RANet
    from chestlab.lightning_modules.networks import create_backbone as create_backbone
    from chestlab.lightning_modules.optimization import Optimization as Optimization
    from chestlab.lightning_modules.segmenter import Segmenter as Segmenter

# Imported on first use, so that a stored model predicts without Lightning.
_MODULES = {
    **dict.fromkeys(["Backbone", "Network", "RANet", "create_backbone"], "networks"),
    "Classifier": "classifier",
    "MoCo": "moco",
    "MoCoSettings": "moco",
    "Optimization": "optimization",
    "Segmenter": "segmenter",
    "penalized_cross_entropy": "losses",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
