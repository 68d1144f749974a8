"""What one training step does. They work with any plain Lightning Trainer."""

from chestlab.lightning_modules.classifier import Classifier
from chestlab.lightning_modules.losses import penalized_cross_entropy
from chestlab.lightning_modules.moco import MoCo, MoCoSettings
from chestlab.lightning_modules.networks import Backbone, Network, RANet, create_backbone
from chestlab.lightning_modules.optimization import Optimization

__all__ = [
    "Backbone",
    "Classifier",
    "MoCo",
    "MoCoSettings",
    "Network",
    "Optimization",
    "RANet",
    "create_backbone",
    "penalized_cross_entropy",
]
