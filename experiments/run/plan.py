"""From a config and its data to the steps of a run. Everything that can be refused is refused here."""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from chestlab.datamodules.batches import check_batch_fits
from chestlab.datamodules.image_set import ImageSet
from chestlab.errors import ChestlabError, did_you_mean
from chestlab.experiments.config.schema import (
    ClassifierStage,
    HeadStage,
    MoCoStage,
    NetworkSettings,
    PretrainStage,
    RunConfig,
    TrainingStage,
)
from chestlab.experiments.config.validation import override
from chestlab.experiments.evaluation.metrics import positive_class
from chestlab.experiments.migrations import FORMAT_1_SETTINGS
from chestlab.experiments.run.data import RunData, load_run_data
from chestlab.experiments.run.stored import StoredRun
from chestlab.lightning_modules.class_tree import Node, build_tree
from chestlab.settings import Settings
from chestlab.storage import fingerprint

# Raise a kind's number when its code starts to give other results, so that old outputs are not taken for new ones.
_VERSIONS = {"moco": 1, "pretrain": 1, "classifier": 1, "features": 1, "head": 1}


class FeatureSettings(Settings):
    mirror: bool


@dataclass(frozen=True, eq=False)
class Step:
    """One folder under `stages/`. It is given training and validation pictures only."""

    name: str
    kind: str
    config: RunConfig
    settings: Any  # the stage's, resolved for this node
    network: NetworkSettings
    parts: dict[str, ImageSet]
    classes: list[str]
    starts: dict[str, "Step"] = field(default_factory=dict)  # backbone -> the step that pretrained it
    source: "Step | None" = None  # the step whose whole output this one reads
    done: dict[str, Any] = field(default_factory=dict)  # its done.json, in the run that is being resumed

    @property
    def inputs(self) -> list["Step"]:
        return list(dict.fromkeys([*self.starts.values(), *filter(None, [self.source])]))

    @property
    def seed(self) -> int:
        return int(fingerprint([self.config.seed, self.name]), 16) % 2**31

    @cached_property
    def checkpoint_hash(self) -> str | None:
        checkpoint = self.network.checkpoint
        return hashlib.sha256(checkpoint.read_bytes()).hexdigest() if checkpoint else None

    @cached_property
    def key(self) -> str:
        """A finished step keeps the key that it was made under, unless one of its inputs is made anew."""
        if self.done and list(self.done["inputs"].values()) == [step.key for step in self.inputs]:
            return self.done["key"]
        return self.key_as_new

    @cached_property
    def key_as_new(self) -> str:
        """A hash of all that decides this step's output, and of no path."""
        config = self.config
        trains = isinstance(self.settings, TrainingStage)
        # MoCo's validation set is only watched. Left out here, it lets all folds share one unlabelled stage.
        deciding = {"train": self.parts["train"]} if self.kind == "moco" else self.parts
        return fingerprint(
            {
                "kind": [self.kind, _VERSIONS[self.kind]],
                "settings": _in_effect(self.settings.model_dump(mode="json", exclude={"network", "nodes", "only"})),
                "network": _in_effect(self.network.model_dump(mode="json", exclude={"checkpoint"})),
                "checkpoint": self.checkpoint_hash,
                "data": {name: images.fingerprint("label") for name, images in deciding.items()},
                "preprocessing": _in_effect(self.parts["train"].preprocessing.model_dump()),
                "classes": None if self.kind == "moco" else self.classes,
                "seed": self.seed,
                "hardware": [config.hardware.devices, config.hardware.precision] if trains else None,
                "inputs": [step.key for step in self.inputs],
            }
        )


def _in_effect(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A setting that is switched off stays out of the key, so that adding one leaves stored stages reusable."""
    values = {name: _in_effect(value) if isinstance(value, dict) else value for name, value in settings.items()}
    return {name: value for name, value in values.items() if value or name in FORMAT_1_SETTINGS}


@dataclass(frozen=True)
class Plan:
    config: RunConfig
    data: RunData
    tree: Node
    positive: str
    steps: list[Step]
    last_steps: dict[str, Step]  # by node of the tree

    @property
    def data_fingerprint(self) -> str:
        return self.data.fingerprint


def make_plan(config: RunConfig, own: StoredRun | None = None, relatives: Sequence[StoredRun] = ()) -> Plan:
    """`own` is this run as its folder has it. Of `relatives`, it takes the split where that fits."""
    _refuse_unused_data(config)
    data = load_run_data(config, own, relatives)
    done = own.done if own else {}
    classes = data.split.images.classes
    tree = build_tree(config.tree, classes)
    positive = positive_class(classes, config.evaluation.positive)

    steps: list[Step] = []
    latest: dict[str, Step] = {}
    for name, stage in config.stages.items():
        if isinstance(stage, MoCoStage | PretrainStage) and (step := _pretraining(name, stage, config, data, latest)):
            step = replace(step, done=done.get(name, {}))
            steps.append(step)
            latest |= dict.fromkeys(step.network.backbones, step)
    last_steps = {}
    for node in tree.decisions:
        steps += _node_steps(node, tree, config, data, latest, done)
        last_steps[node.name] = steps[-1]
    _check_steps(steps, last_steps.values())
    return Plan(config, data, tree, positive, steps, last_steps)


def _refuse_unused_data(config: RunConfig) -> None:
    if config.data.unlabeled and "unlabeled" not in config.readable_data:
        raise ChestlabError(f"--unlabeled was given, but {config.recipe} has no MoCo stage with `images: unlabeled`.")
    if config.data.pretrain and "pretrain" not in config.readable_data:
        raise ChestlabError(f"--pretrain-data was given, but {config.recipe} has no stage of kind pretrain.")


def _pretraining(
    name: str, stage: MoCoStage | PretrainStage, config: RunConfig, data: RunData, latest: dict[str, Step]
) -> Step | None:
    """None if the stage's data was not given."""
    network = override(config.network, stage.network, f"stages.{name}.network")
    if isinstance(stage, PretrainStage):
        if data.pretrain is None:
            return None
        parts = {part: data.pretrain.part(part) for part in ("train", "val")}
        classes = data.pretrain.images.classes
    else:
        images = data.split.part("train") if stage.images == "train" else data.unlabeled
        if images is None:
            return None
        parts, classes = {"train": images, "val": data.split.part("val")}, data.split.images.classes
        backbone = stage.backbone or network.backbones[0]
        checkpoint = network.checkpoint if backbone == network.backbones[0] else None
        network = NetworkSettings(
            backbones=[backbone], pretrained=network.pretrained, checkpoint=checkpoint, view=network.view
        )
    return Step(name, stage.kind, config, stage, network, parts, classes, _starts(network, latest))


def _node_steps(
    node: Node,
    tree: Node,
    config: RunConfig,
    data: RunData,
    latest: dict[str, Step],
    done: Mapping[str, dict[str, Any]],
) -> list[Step]:
    parts = {}
    for part in ("train", "val"):
        images = data.split.part(part)
        images = images.where(images.rows["label"].isin(node.leaves))
        parts[part] = images.assign(label=images.rows["label"].map(node.choice_of_class))
    suffix = "" if len(tree.decisions) == 1 else "." + re.sub(r"[^\w-]", "_", node.name)
    network, steps = config.network, list[Step]()

    def add(name: str, kind: str, settings: Settings) -> None:
        source = steps[-1] if steps else None
        starts = {} if source else _starts(network, latest)
        name += suffix
        steps.append(
            Step(name, kind, config, settings, network, parts, node.choices, starts, source, done.get(name, {}))
        )

    for name, stage in sorted(config.stages.items(), key=lambda item: item[1].kind == "head"):
        if isinstance(stage, ClassifierStage | HeadStage):
            _check_node_names(name, [*stage.nodes, *(getattr(stage, "only", None) or [])], tree)
            stage = override(stage, stage.nodes.get(node.name, {}), f"stages.{name}.nodes.{node.name}")
        if isinstance(stage, ClassifierStage):
            network = override(network, stage.network, f"stages.{name}.network")
            add(name, "classifier", stage)
        elif isinstance(stage, HeadStage) and (stage.only is None or node.name in stage.only):
            if not steps:  # layers that no stage trains would be random
                network = network.model_copy(update={"squeeze_excite": False, "hidden": []})
            add("features", "features", FeatureSettings(mirror=config.evaluation.mirror))
            add(name, "head", stage)
    if not steps:
        raise ChestlabError(f"No stage decides the node '{node.name}': there is no classifier, and it has no head.")
    return steps


def _starts(network: NetworkSettings, latest: dict[str, Step]) -> dict[str, Step]:
    return {backbone: latest[backbone] for backbone in network.backbones if backbone in latest}


def _check_node_names(stage: str, names: list[str], tree: Node) -> None:
    known = [node.name for node in tree.decisions]
    for name in (name for name in names if name not in known):
        raise ChestlabError(
            f"stages.{stage} names the node '{name}', but the tree has {', '.join(known)}.{did_you_mean(name, known)}"
        )


def _check_steps(steps: list[Step], last_steps: Iterable[Step]) -> None:
    used = {*last_steps, *(source for step in steps for source in step.inputs)}
    for step in steps:
        if [other.name.casefold() for other in steps].count(step.name.casefold()) > 1:
            raise ChestlabError(f"Two stages would both be written to stages/{step.name}. Rename one.")
        if step not in used:
            raise ChestlabError(
                f"Stage {step.name} would pretrain {', '.join(step.network.backbones)}, which no later stage uses."
            )
        if step.network.checkpoint and not step.network.checkpoint.is_file():
            raise ChestlabError(f"The checkpoint {step.network.checkpoint} does not exist.")
        if isinstance(step.settings, TrainingStage) and not step.done:
            try:
                check_batch_fits(len(step.parts["train"]), step.settings.batch_size, step.config.hardware.devices)
            except ChestlabError as error:
                stage = step.name.split(".")[0]
                raise ChestlabError(f"Stage {step.name}: {error} The option is --stages.{stage}.batch_size.") from None
