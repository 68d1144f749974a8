"""Building a step's network, with the weights that it starts from."""

from collections.abc import Iterable

import torch

from chestlab.errors import ChestlabError
from chestlab.experiments.networks import WEIGHTS, build_network, read_weights
from chestlab.experiments.run.plan import Step
from chestlab.experiments.stages.context import Context
from chestlab.lightning_modules.networks import Network
from chestlab.lightning_modules.networks.transfer import load_weights


def check_buildable(steps: Iterable[Step]) -> None:
    """Download what will be needed, so that no stage fails for it after others have trained."""
    widths: dict[str, int] = {}
    for step in steps:
        description = step.network.model_dump_json() + str(_fresh_backbones(step))
        if description not in widths:
            network = build_network(step.network, step.config.data.image_size, 0, _fresh_backbones(step))
            widths[description] = network.num_features
        most = min(widths[description], len(step.parts["train"]))
        if step.kind == "head" and step.settings.reducer != "none" and step.settings.components > most:
            raise ChestlabError(
                f"Stage {step.name} asks for {step.settings.components} components, but there are only "
                f"{widths[description]} features and {len(step.parts['train'])} training images."
            )


def starting_network(step: Step, context: Context) -> Network:
    return _network(step, context, trained_in=step.source)


def final_network(step: Step, context: Context) -> Network:
    """The network of the node that ends in `step`."""
    while step.source:
        step = step.source
    return _network(step, context, trained_in=step if step.kind == "classifier" else None)


def _network(step: Step, context: Context, trained_in: Step | None) -> Network:
    """The same on every rank, though only the leader reads files or downloads."""
    size = step.config.data.image_size
    num_classes = len(step.classes) if trained_in or step.kind in ("pretrain", "classifier") else 0

    def build() -> Network:
        torch.manual_seed(step.seed)
        if not context.cluster.is_leader:
            return build_network(step.network, size, num_classes)
        if trained_in:
            network = build_network(step.network, size, num_classes)
            load_weights(network, read_weights(context.folder.stage(trained_in.name) / WEIGHTS))
            return network
        network = build_network(step.network, size, num_classes, _fresh_backbones(step))
        for name, backbone in zip(step.network.backbones, network.backbones, strict=True):
            if earlier := step.starts.get(name):
                weights = read_weights(context.folder.stage(earlier.name) / WEIGHTS)
                load_weights(backbone, weights, f"backbones.{earlier.network.backbones.index(name)}.")
        return network

    network = context.cluster.everywhere(build)
    if context.cluster.size > 1:
        network.load_state_dict(context.cluster.on_leader(network.state_dict))
    return network


def _fresh_backbones(step: Step) -> list[str]:
    return [] if step.source else [name for name in step.network.backbones if name not in step.starts]
