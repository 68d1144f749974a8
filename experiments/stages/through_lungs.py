"""Cropping a step's images to the lungs, with the segmenter of an earlier step."""

from dataclasses import replace

from chestlab.experiments.model.framing import check_fits, framed
from chestlab.experiments.stages.context import Context
from chestlab.experiments.stages.step import Step
from chestlab.experiments.store.folder import WEIGHTS
from chestlab.lightning_modules.networks.lung_finder import LungFinder
from chestlab.lightning_modules.networks.lung_view import LungView
from chestlab.lightning_modules.networks.transfer import read_weights


def finder_of(segmenter: Step, context: Context) -> LungFinder:
    """Load the network that the finished step `segmenter` saved. All ranks must call this together."""
    folder, name = context.folder, segmenter.name
    size, weights = context.cluster.on_leader(
        lambda: (folder.done(name)["size"], read_weights(folder.stage(name) / WEIGHTS))
    )
    return LungFinder.from_weights(size, weights)


def view_of(step: Step, context: Context) -> LungView | None:
    """Return the module that crops the images of `step`, or None without `lungs`. All ranks must call this together."""
    return step.lungs and LungView(finder_of(step.lungs.segmenter, context), step.lungs.framing)


def through_lungs(step: Step, context: Context) -> Step:
    """Return `step` with its images cropped to the lungs. All ranks must call this together.

    The step is returned unchanged if `lungs` is off, or if its stage crops the images itself.

    Raises:
        ChestlabError: If the segmenter finds no lungs in most of the training images.
    """
    if (view := view_of(step, context)) is None:
        return step
    context.cluster.on_leader(lambda: check_fits(view.finder, step.parts["train"].single_images()[0]))
    if step.stage.frames_itself:
        return step
    return replace(step, parts={name: framed(view, one, context.cluster).images for name, one in step.parts.items()})
