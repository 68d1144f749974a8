"""Giving the steps that follow a segmenter the pictures that their model will see."""

from dataclasses import replace

import numpy as np
import torch

from chestlab.datamodules.image_set import ImageSet
from chestlab.errors import ChestlabError
from chestlab.experiments.model.batching import as_input
from chestlab.experiments.model.framing import framed
from chestlab.experiments.stages.context import Context
from chestlab.experiments.stages.step import Step
from chestlab.experiments.store.folder import WEIGHTS
from chestlab.lightning_modules.networks.lung_finder import LungFinder
from chestlab.lightning_modules.networks.lung_view import LungView
from chestlab.lightning_modules.networks.transfer import read_weights

_TRIED = 64
_MOST_IMPLAUSIBLE = 0.7  # many slices of a scan show no lungs


def finder_of(segmenter: Step, context: Context) -> LungFinder:
    folder, name = context.folder, segmenter.name
    size, weights = context.cluster.on_leader(
        lambda: (folder.done(name)["size"], read_weights(folder.stage(name) / WEIGHTS))
    )
    return LungFinder.from_weights(size, weights)


def view_of(step: Step, context: Context) -> LungView | None:
    return step.lungs and LungView(finder_of(step.lungs.segmenter, context), step.lungs.framing)


def through_lungs(step: Step, context: Context) -> Step:
    """All ranks call this together."""
    if (view := view_of(step, context)) is None:
        return step
    context.cluster.on_leader(lambda: _check_fits(view.finder, step.parts["train"].pictures()[0]))
    if step.stage.frames_itself:
        return step
    return replace(step, parts={name: framed(view, one, context.cluster).images for name, one in step.parts.items()})


@torch.no_grad()
def _check_fits(finder: LungFinder, images: ImageSet) -> None:
    some = as_input(images.pixels(np.random.default_rng(0).permutation(len(images))[:_TRIED]), torch.device("cpu"))
    if (share := finder.is_implausible(finder(some), strictly=True).float().mean()) > _MOST_IMPLAUSIBLE:
        raise ChestlabError(
            f"The segmenter finds no plausible lungs in {share:.0%} of the pictures of {images.table.name} that it "
            "tried. It must have learnt from the same kind, CT or X-ray, the same way up. Choose another --mask-data."
        )
