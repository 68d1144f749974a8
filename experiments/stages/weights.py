"""Building a step's network, with the weights that it starts from."""

from collections.abc import Iterable

import torch

from chestlab.experiments.run.first_weights import first_network
from chestlab.experiments.run.folder import WEIGHTS
from chestlab.experiments.stages.context import Context
from chestlab.experiments.stages.step import Step
from chestlab.lightning_modules.networks import Network
from chestlab.lightning_modules.networks.blueprint import Blueprint
from chestlab.lightning_modules.networks.transfer import load_weights, read_weights


def check_steps(steps: Iterable[Step]) -> None:
    """Download and try what will be needed, so that no stage fails for it after others have trained."""
    description, network = None, None
    for step in steps:
        step.stage.check_data(step)
        if not step.stage.uses_network:
            continue
        needed = step.network, _fresh_backbones(step), step.classes
        if network is None or needed != description:
            description, network = needed, _first_network(step, with_output=True)
        step.stage.check(step, network)


def starting_network(step: Step, context: Context, with_output: bool = False) -> Network:
    """As the step before left it, or else new. A new one has an output layer only `with_output`."""
    return _network(step, context, _last_trained(step.source), with_output)


def final_network(step: Step, context: Context) -> Network:
    """The network of the node that ends in `step`."""
    return _network(step, context, _last_trained(step), with_output=False)


def _last_trained(step: Step | None) -> Step | None:
    while step and not step.stage.leaves_network:
        step = step.source
    return step


def _network(step: Step, context: Context, trained_in: Step | None, with_output: bool) -> Network:
    """The same on every rank, though only the leader reads files or downloads."""
    cluster, built = context.cluster, list[Network]()
    while step.source and not trained_in:
        step = step.source

    def build() -> Blueprint | None:
        torch.manual_seed(step.seed)
        if trained_in:
            network = step.network.build(step.config.data.image_size, len(step.classes))
            load_weights(network, read_weights(context.folder.stage(trained_in.name) / WEIGHTS))
        else:
            network = _first_network(step, with_output)
            for name, backbone in zip(step.network.names, network.backbones, strict=True):
                if earlier := step.starts.get(name):
                    weights = read_weights(context.folder.stage(earlier.name) / WEIGHTS)
                    load_weights(backbone, weights, f"backbones.{earlier.network.names.index(name)}.")
        built.append(network)
        return Blueprint.of(network)

    blueprint = cluster.on_leader(build)
    network = cluster.everywhere(lambda: blueprint.network() if blueprint and not built else built[0])
    if cluster.size > 1:
        network.load_state_dict(cluster.on_leader(network.state_dict))
    return network


def _first_network(step: Step, with_output: bool) -> Network:
    return first_network(step.network, step.config.data.image_size, step.classes * with_output, _fresh_backbones(step))


def _fresh_backbones(step: Step) -> list[int]:
    return [] if step.source else [place for place, name in enumerate(step.network.names) if name not in step.starts]
