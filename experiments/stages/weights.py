"""Building a step's network, with the weights that it starts from."""

from collections.abc import Iterable

import torch

from chestlab.errors import ChestlabError, DataChangedError
from chestlab.experiments.config.documents import shipped
from chestlab.experiments.config.recipes import load_config
from chestlab.experiments.model.first_weights import first_network, weights_hash
from chestlab.experiments.stages.context import Context
from chestlab.experiments.stages.step import Step
from chestlab.experiments.store.folder import WEIGHTS
from chestlab.lightning_modules.networks import Network
from chestlab.lightning_modules.networks.blueprint import Blueprint
from chestlab.lightning_modules.networks.chest_models import CHEST_MODELS
from chestlab.lightning_modules.networks.transfer import load_weights, read_weights
from chestlab.terminal import notify


def check_steps(steps: Iterable[Step]) -> None:
    """Build and check the network and data of all `steps`, so that none fails after others have trained.

    Raises:
        ChestlabError: If weights cannot be loaded or downloaded, or a stage rejects its network or data.
    """
    description, network, loaded = None, None, set[int]()
    for step in steps:
        step.stage.check_data(step)
        if not step.stage.uses_network:
            continue
        needed = step.network, step.classes
        if network is None or needed != description or not loaded.issuperset(_fresh_backbones(step)):
            loaded = set(_fresh_backbones(step))
            description, network = needed, _first_network(step, with_output=True)
            _check_blocks(step, network)
            _note_other_image_size(step)
        step.stage.check(step, network)


def starting_network(step: Step, context: Context, with_output: bool = False) -> Network:
    """Return the network that a step starts from. All ranks must call this together.

    Args:
        step: The step that is about to run.
        context: The step's context.
        with_output: Whether a newly built network gets an output layer.

    Returns:
        The network as the previous step saved it, or a new one if there is no such step.
    """
    return _network(step, context, _last_trained(step.source), with_output)


def final_network(step: Step, context: Context) -> Network:
    """Return the trained network of the node that ends with `step`. All ranks must call this together."""
    return _network(step, context, _last_trained(step), with_output=False)


def _last_trained(step: Step | None) -> Step | None:
    while step and not step.stage.leaves_network:
        step = step.source
    return step


def _network(step: Step, context: Context, trained_in: Step | None, with_output: bool) -> Network:
    """Build the same network on every rank. Only rank 0 reads files or downloads weights."""
    cluster, built = context.cluster, list[Network]()
    while step.source and not trained_in:
        step = step.source

    def load() -> Network:
        torch.manual_seed(step.seed)
        if trained_in:
            network = step.network.build(step.config.data.image_size, len(step.classes), timm_vit_only=step.legacy)
            load_weights(network, read_weights(context.folder.stage(trained_in.name) / WEIGHTS))
        else:
            network = _first_network(step, with_output)
            if weights_hash(step.network) != step.weights_hash:  # or the step's key would name other weights
                raise DataChangedError.of(
                    filter(None, step.network.checkpoints) if step.network.checkpoint else step.network.names
                )
            for name, backbone in zip(step.network.names, network.backbones, strict=True):
                if earlier := step.starts.get(name):
                    weights = read_weights(context.folder.stage(earlier.name) / WEIGHTS)
                    load_weights(backbone, weights, f"backbones.{earlier.network.names.index(name)}.")
        return network

    def build() -> Blueprint | None:
        if trained_in or step.starts or step.stage.leaves_network:
            built.append(load())
        else:  # a network that nothing trains is the same in every fold, and copying it is faster than building it
            name = [repr(step.network), step.weights_hash, step.config.data.image_size, step.seed, step.legacy]
            built.append(context.features.frozen_network([*name, with_output and step.classes], load))
        return Blueprint.of(built[0])

    blueprint = cluster.on_leader(build)
    network = cluster.everywhere(lambda: blueprint.network() if blueprint and not built else built[0])
    if cluster.size > 1:
        network.load_state_dict(cluster.on_leader(network.state_dict))
    return network


def _first_network(step: Step, with_output: bool) -> Network:
    classes = step.classes if with_output else []
    return first_network(step.network, step.config.data.image_size, classes, _fresh_backbones(step), step.legacy)


def _check_blocks(step: Step, network: Network) -> None:
    """Report `network.blocks` if no backbone can use it.

    That is only a notice where the recipe chose the blocks for its own transformer and the user replaced that.
    """
    config = step.config
    is_one_of_several = len(step.network.backbones) < len(config.network.backbones)  # as in pretraining
    if not step.network.blocks or step.legacy or is_one_of_several:
        return
    if any(backbone.reads_blocks for backbone in network.backbones):
        return
    problem = (
        f"network.blocks needs a vision transformer whose blocks give maps of one size, unlike {step.network.names[0]}."
    )
    if config.recipe in shipped("recipe") and not load_config(config.recipe).network.blocks:
        raise ChestlabError(f"{problem} Leave the setting out.")
    notify(f"{problem} The whole network is used.")


def _note_other_image_size(step: Step) -> None:
    """Warn if a chest model gets another image size than its own, as from a config written for another backbone."""
    size = step.config.data.image_size
    for model in filter(None, map(CHEST_MODELS.get, step.network.names)):
        if size != model.image_size and not (step.source or step.starts):
            notify(f"{model.title} was trained on {model.image_size}-pixel images, and data.image_size is {size}.")


def _fresh_backbones(step: Step) -> list[int]:
    return [] if step.source else [place for place, name in enumerate(step.network.names) if name not in step.starts]
