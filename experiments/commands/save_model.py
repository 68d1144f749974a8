"""Storing a module that was trained in a user's own Trainer."""

from collections.abc import Sequence
from copy import deepcopy
from functools import reduce
from operator import or_
from os import PathLike
from pathlib import Path
from typing import cast

from torch import nn

from chestlab.datamodules import ImageDataModule
from chestlab.datamodules.image_set import data_folders
from chestlab.errors import ChestlabError
from chestlab.experiments.distributed.cluster import Cluster, choose_device
from chestlab.experiments.evaluation.scoring import calibrate
from chestlab.experiments.model.features import FeatureStore
from chestlab.experiments.model.lungs import Lungs
from chestlab.experiments.model.model import Model
from chestlab.experiments.model.node import NodeModel
from chestlab.experiments.model.targets import target_for
from chestlab.experiments.store.folder import RunFolder
from chestlab.experiments.store.trained_on import Seen
from chestlab.lightning_modules.networks.from_timm import is_timm_model, network_from_timm
from chestlab.ownership import check_outside_data


def save_model(
    module: nn.Module,
    data: ImageDataModule,
    out: str | PathLike[str],
    *,
    pretrained_on: Sequence[ImageDataModule] = (),
    positive: str | None = None,
    sensitivity: float = 0.95,
) -> Path:
    """Save a network from your own Trainer as a model that `predict`, `evaluate` and `export` can use.

    A copy of the network is calibrated on the validation split. If `data` has `lungs`, the model includes that
    segmenter and takes whole images.

    Args:
        module: The trained LightningModule, or its network. The network is a `Network`, or a model from
            `timm.create_model(name, in_chans=1, num_classes=...)`.
        data: The labelled DataModule that it was trained on.
        out: A new or empty folder.
        pretrained_on: Other DataModules that it was trained on. `evaluate` leaves out their training and validation
            images, as it does those of `data`.
        positive: The positive class. By default it is inferred from the names of the classes.
        sensitivity: The sensitivity that the threshold must reach on the validation split.

    Returns:
        The folder `out`.

    Raises:
        ChestlabError: If `out` is not empty or is inside the data, or the network does not fit the labels of `data`.

    Example:
        ```python
        trainer.fit(module, data)
        folder = chestlab.save_model(module, data, "runs/own")
        table = chestlab.Predictor(folder).predict("scans")
        ```
    """
    folder = RunFolder(Path(out))
    if not folder.is_empty:
        raise ChestlabError(f"{out} exists and is not empty. Choose a new folder.")
    for one in (data, *pretrained_on):
        one.setup()
    if data.split is None:
        raise ChestlabError("save_model needs the labelled DataModule that the module was trained on.")
    check_outside_data(folder.path, data_folders(data.table))
    network = deepcopy(getattr(module, "network", module)).float()
    if is_timm_model(network):
        network = network_from_timm(network, data.preprocessing.image_size)
    node = NodeModel.assemble(network)
    if node.network.num_classes != len(data.classes):
        raise ChestlabError(
            f"The network has {node.network.num_classes} outputs, but the data {len(data.classes)} classes."
        )
    view = cast(Lungs, data.lungs).view(data.preprocessing.image_size) if data.lungs else None
    target = target_for(data.split.images, positive=positive)
    model = Model.assemble(target, data.split, [node], "a Trainer of your own", [view])
    model.target.check_trained(module, data.parts["train"])
    store = FeatureStore(Cluster(choose_device()))
    calibrate(model, data.whole_parts["train"], data.whole_parts["val"], store, sensitivity, data.balance)
    _seen_by([data, *pretrained_on], whole_volumes=data.split.kind != "random").write(folder)
    model.save(folder / "model")
    return folder.path


def _seen_by(modules: Sequence[ImageDataModule], whole_volumes: bool) -> Seen:
    """Return the images that the DataModules, and the runs of their segmenters, trained or validated on."""
    parts = [images for one in modules for part, images in one.whole_parts.items() if part != "test"]
    runs = [RunFolder(cast(Lungs, one.lungs).folder) for one in modules if one.lungs]
    return reduce(or_, map(Seen.read, filter(Seen.is_in, runs)), Seen.of(parts, whole_volumes))
