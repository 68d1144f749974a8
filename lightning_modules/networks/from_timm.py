"""Turning a classifier that `timm.create_model` made into a `Network`, which a stored model can rebuild."""

from typing import Any, cast

import torch
from torch import nn

from chestlab.errors import ChestlabError
from chestlab.lightning_modules.networks.backbones import Backbone
from chestlab.lightning_modules.networks.network import Network
from chestlab.lightning_modules.networks.sources import Architecture

_TOLERANCE = 1e-3


def is_timm_model(module: nn.Module) -> bool:
    """Return whether `timm.create_model` made `module`."""
    return "architecture" in getattr(module, "pretrained_cfg", {})


def network_from_timm(model: Any, image_size: int) -> Network:
    """Return a `Network` with the weights and the logits of a timm model that takes grey images in [0, 1].

    Raises:
        ChestlabError: If the model was built with options or changes that its name does not tell.
    """
    name, classifier = model.pretrained_cfg["architecture"], model.get_classifier()
    problem = (
        f"This {name} cannot be rebuilt from its name, `in_chans=1` and `num_classes`. To store a network with other "
        "options, wrap it in a class of your own and train Network([create_backbone('module:Class')], classes)."
    )
    if not isinstance(classifier, nn.Linear):
        raise ChestlabError(problem)
    images = torch.rand(2, 1, image_size, image_size, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        expected = model.cpu().eval()(images)
    # The mean of the feature map is tried first, since Grad-CAM can point to a place in it.
    for pools_itself in (False, True):
        source = Architecture(library="timm", name=name, config={"in_chans": 1}, pools_itself=pools_itself)
        backbone = Backbone(source, pretrained=False, image_size=image_size)
        backbone.use_statistics({"mean": [0.0], "std": [1.0]})
        trunk, weights = backbone.trunk.model if pools_itself else backbone.trunk, model.state_dict()
        if any(key not in weights or weights[key].shape != value.shape for key, value in trunk.state_dict().items()):
            raise ChestlabError(problem)
        trunk.load_state_dict(weights, strict=False)
        if backbone.num_features != classifier.in_features:
            continue
        network = Network([backbone], classifier.out_features).eval()
        cast(nn.Sequential, network.output)[-1].load_state_dict(classifier.state_dict(), strict=False)
        with torch.no_grad():
            if torch.allclose(network(images), expected, rtol=_TOLERANCE, atol=_TOLERANCE * expected.std().item()):
                return network
    raise ChestlabError(problem)
