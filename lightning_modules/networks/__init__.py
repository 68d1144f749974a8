"""Plain `nn.Module`s; nothing here imports Lightning."""

from chestlab.lightning_modules.networks.backbones import Backbone, RANet, create_backbone
from chestlab.lightning_modules.networks.network import Network

__all__ = ["Backbone", "Network", "RANet", "create_backbone"]
