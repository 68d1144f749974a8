"""Planning the steps of a run from its settings and data."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_

from chestlab.datamodules.attributes import subgroups_of
from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.loading.balance import has_several_sites
from chestlab.datamodules.snapshot import Snapshot
from chestlab.errors import ChestlabError
from chestlab.experiments.config.schema import RunConfig
from chestlab.experiments.data.run_data import RunData, load_run_data
from chestlab.experiments.model.target import Target
from chestlab.experiments.model.targets import target_for
from chestlab.experiments.model.targets.classes import Classes
from chestlab.experiments.stages.planning import NodePlanner, Planner
from chestlab.experiments.stages.step import Step
from chestlab.experiments.stages.training import refuse_unused_tuning
from chestlab.experiments.store.migrations import has_legacy_networks
from chestlab.experiments.store.stored import StoredRun
from chestlab.experiments.store.trained_on import Seen

_OF_PIXELS = Classes.flat(["lung", "other"])


@dataclass(frozen=True)
class Plan:
    """Everything that a run will do, worked out before anything trains.

    Attributes:
        config: The settings.
        data: The images and their split.
        target: What the model predicts.
        steps: The steps, in the order in which they run.
        last_steps: The last step of each node of the class tree, by the node's name.
        folds: The plan of each fold. A run with folds has no steps of its own.
    """

    config: RunConfig
    data: RunData
    target: Target
    steps: list[Step]
    last_steps: dict[str, Step]
    folds: tuple["Plan", ...] = ()

    def trained_on(self) -> Seen:
        """Return the images and patients that any step or fold trains or validates on."""
        plans = self.folds or [self]
        whole_volumes = self.data.split.kind != "random"
        segmenter_parts = [one.segmenter_parts for one in plans]
        for_masks = [Seen.of(parts, whole_volumes) for parts in segmenter_parts if any(map(len, parts))]
        return reduce(or_, [one.data.trained_on() for one in plans] + for_masks)

    @property
    def segmenter_parts(self) -> list[ImageSet]:
        """The images that a segmenter learns from. Each has the hash of its mask as its label."""
        return [part for step in self.steps if not step.stage.uses_network for part in step.parts.values()]


def make_plan(
    config: RunConfig,
    own: StoredRun | None = None,
    relatives: Sequence[StoredRun] = (),
    precision: str = "32-true",
    snapshot: Snapshot | None = None,
) -> Plan:
    """Read and split the data, and let each stage add its steps.

    Args:
        config: The run's settings.
        own: What the run's folder holds already, if it is being resumed.
        relatives: Other runs, whose split is reused if it fits.
        precision: The training precision, with `auto` resolved.
        snapshot: Data that was read before. Plans that share it see the same data. By default the data is read afresh.

    Raises:
        ChestlabError: If the data cannot be used, or the stages do not fit it or each other.
    """
    _refuse_unused_data(config)
    data = load_run_data(config, own, relatives, snapshot or Snapshot())
    subgroups_of(data.split.images, config.evaluation.by)  # refuses an unknown column
    if config.balance_sites and not has_several_sites(data.split.images):
        raise ChestlabError(
            "balance_sites needs two sites or more. Sites come from a manifest's `site` column, or from several sets."
        )
    target = (
        _OF_PIXELS
        if config.product != "classifier"
        else target_for(data.split.images, config.tree, config.evaluation.positive)
    )
    target.check_rule(config.evaluation.rule)
    planner = Planner(config, data, target, precision, own.done if own else {}, has_legacy_networks(own))
    last_steps = {}
    for name, stage in config.stages.items():
        stage.plan_once(name, planner)
    if config.product == "backbone" and not any(step.stage.pretrains for step in planner.steps):
        raise ChestlabError(
            f"Nothing can be learnt from {data.split.images.table.name}: no set has labels of two classes, and no MoCo "
            "stage has images. To learn without labels, give the images as --unlabeled to the recipe `pretrain`."
        )
    if config.product != "classifier":
        return Plan(config, data, target, planner.steps, {config.product: planner.steps[-1]})
    for node in target.tree.decisions:
        chain = NodePlanner(planner, node)
        for name, stage in sorted(config.stages.items(), key=lambda item: item[1].order):
            stage.plan_node(name, chain)
        if chain.last is None:
            raise ChestlabError(f"No stage decides the node '{node.name}': there is no classifier, and it has no head.")
        last_steps[node.name] = chain.last
    _check_steps(planner.steps, last_steps.values())
    refuse_unused_tuning(config, planner.steps)
    return Plan(config, data, target, planner.steps, last_steps)


def _refuse_unused_data(config: RunConfig) -> None:
    if config.data.unlabeled and "unlabeled" not in config.readable_data:
        raise ChestlabError(f"--unlabeled was given, but {config.recipe} has no MoCo stage with `images: unlabeled`.")
    if config.data.pretrain and "pretrain" not in config.readable_data:
        raise ChestlabError(f"--pretrain-data was given, but {config.recipe} has no stage of kind pretrain.")
    if config.data.masks and "masks" not in config.readable_data:
        raise ChestlabError("--mask-data was given, but the whole image is used. Add --lungs mask or --lungs crop.")


def _check_steps(steps: list[Step], last_steps: Iterable[Step]) -> None:
    used = {*last_steps, *(source for step in steps for source in step.inputs)}
    for step in steps:
        if [other.name.casefold() for other in steps].count(step.name.casefold()) > 1:
            raise ChestlabError(f"Two stages would both be written to stages/{step.name}. Rename one.")
        if step not in used:
            names = ", ".join(step.network.names)
            raise ChestlabError(f"Stage {step.name} would pretrain {names}, which no later stage uses.")
