"""From a config and its data to the steps of a run."""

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
    config: RunConfig
    data: RunData
    target: Target
    steps: list[Step]
    last_steps: dict[str, Step]  # by node of the tree
    folds: tuple["Plan", ...] = ()  # in place of steps

    def trained_on(self) -> Seen:
        plans = self.folds or [self]
        whole_volumes = self.data.split.kind != "random"
        for_masks = [Seen.of(parts, whole_volumes) for one in plans if any(map(len, parts := one.segmenter_parts))]
        return reduce(or_, [one.data.trained_on() for one in plans] + for_masks)

    @property
    def segmenter_parts(self) -> list[ImageSet]:
        """What a segmenter learns from, labelled with hashes of the masks."""
        return [part for step in self.steps if not step.stage.uses_network for part in step.parts.values()]


def make_plan(
    config: RunConfig,
    own: StoredRun | None = None,
    relatives: Sequence[StoredRun] = (),
    precision: str = "32-true",
    snapshot: Snapshot | None = None,
) -> Plan:
    """`own` is this run as its folder has it. Of `relatives`, it takes the split where that fits.

    Plans that share a `snapshot` share their data. Without one, the data is read as it is now.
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
        raise ChestlabError("--mask-data was given, but the whole picture is used. Add --lungs mask or --lungs crop.")


def _check_steps(steps: list[Step], last_steps: Iterable[Step]) -> None:
    used = {*last_steps, *(source for step in steps for source in step.inputs)}
    for step in steps:
        if [other.name.casefold() for other in steps].count(step.name.casefold()) > 1:
            raise ChestlabError(f"Two stages would both be written to stages/{step.name}. Rename one.")
        if step not in used:
            names = ", ".join(step.network.names)
            raise ChestlabError(f"Stage {step.name} would pretrain {names}, which no later stage uses.")
