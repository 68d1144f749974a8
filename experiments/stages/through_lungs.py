"""Giving the steps that follow a segmenter the pictures that their model will see."""

from dataclasses import replace

from chestlab.experiments.model.framing import check_fits, framed
from chestlab.experiments.stages.context import Context
from chestlab.experiments.stages.step import Step
from chestlab.experiments.store.folder import WEIGHTS
from chestlab.lightning_modules.networks.lung_finder import LungFinder
from chestlab.lightning_modules.networks.lung_view import LungView
from chestlab.lightning_modules.networks.transfer import read_weights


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
    context.cluster.on_leader(lambda: check_fits(view.finder, step.parts["train"].single_images()[0]))
    if step.stage.frames_itself:
        return step
    return replace(step, parts={name: framed(view, one, context.cluster).images for name, one in step.parts.items()})
