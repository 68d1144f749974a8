"""A stage as planned for one run, and the key under which its output is kept."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from chestlab.component import components_in
from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.loading.balance import Strata, classes_of, has_several_sites, is_imbalanced, strata_of
from chestlab.datamodules.readers.margins import WHOLE
from chestlab.experiments.config.network import NetworkSettings
from chestlab.experiments.config.schema import RunConfig
from chestlab.experiments.model.first_weights import building_key, weights_hash
from chestlab.experiments.model.target import Target
from chestlab.experiments.model.targets import TARGETS
from chestlab.experiments.stages.stage import Stage
from chestlab.experiments.store.migrations import FORMAT_1_SETTINGS
from chestlab.lightning_modules.networks.lung_view import Framing
from chestlab.lightning_modules.networks.sources import users_class, without_path
from chestlab.storage import fingerprint


class Lungs(NamedTuple):
    segmenter: "Step"
    framing: Framing


@dataclass(frozen=True, eq=False)
class Step:
    """One folder under `stages/`. It is given training and validation pictures only."""

    name: str
    stage: Stage  # with this node's changes applied
    config: RunConfig
    precision: str  # with `auto` resolved
    network: NetworkSettings
    parts: dict[str, ImageSet]
    classes: list[str]
    starts: dict[str, "Step"] = field(default_factory=dict)  # backbone -> the step that pretrained it
    source: "Step | None" = None  # the step whose whole output this one reads
    done: dict[str, Any] = field(default_factory=dict)  # its done.json, in the run that is being resumed
    lungs: Lungs | None = None  # through which it sees its `parts`, once it runs
    legacy: bool = False  # of a run that `migrations.has_legacy_networks`
    probe: ImageSet | None = None  # whole images, which are only watched, and so are not in the key

    @property
    def inputs(self) -> list["Step"]:
        others = filter(None, [self.source, self.lungs and self.lungs.segmenter])
        return list(dict.fromkeys([*self.starts.values(), *others]))

    @property
    def seed(self) -> int:
        return int(fingerprint([self.config.seed, self.name]), 16) % 2**31

    @cached_property
    def target(self) -> Target:
        """What a stage that learns labels is to predict: the choices of one node, or the labels of a second set."""
        return TARGETS[self.parts["train"].table.label_kind.name].flat(self.classes)

    @cached_property
    def balances(self) -> bool:
        return self.config.balance and self.stage.learns_labels and is_imbalanced(self.parts["train"])

    @cached_property
    def balances_sites(self) -> bool:
        return self.config.balance_sites and self.stage.learns_labels and has_several_sites(self.parts["train"])

    @cached_property
    def strata(self) -> Strata | None:
        """What is to weigh the same among the training images of a stage that learns labels."""
        return strata_of(self.parts["train"], self.config.balance, self.config.balance_sites)

    @cached_property
    def weights_hash(self) -> str | None:
        return weights_hash(self.network)

    @cached_property
    def key(self) -> str:
        """A finished step keeps the key that it was made under, unless one of its inputs is made anew."""
        if self.done and list(self.done["inputs"].values()) == [step.key for step in self.inputs]:
            return self.done["key"]
        return self.key_as_new

    @cached_property
    def key_as_new(self) -> str:
        return self.key_from(self.precision, [step.key for step in self.inputs])

    def key_from(self, precision: str, inputs: list[str]) -> str:
        """A hash of all that decides this step's output, and of no path."""
        network = self.network.model_dump(mode="json", exclude={"checkpoint"})
        parts = {
            "kind": [self.stage.kind, self.stage.version],
            "settings": _in_effect(self.stage.model_dump(mode="json", exclude=self.stage.unkeyed)),
            "network": _in_effect(network | {"backbones": list(map(without_path, network["backbones"]))}),
            "checkpoint": self.weights_hash,
            "data": {name: images.fingerprint("label") for name, images in self.parts.items()},
            "preprocessing": _in_effect(self._preprocessing()),
            "classes": self.classes,
            "seed": self.seed,
            "hardware": None,
            "inputs": inputs,
        } | self.stage.key_parts(self, precision)
        own_classes = [*components_in(parts), *filter(None, map(users_class, self.network.backbones))]
        code = [component.source_hash() for component in own_classes]
        balanced = self.config.balance and self.stage.learns_labels and self.target.balancing_key(self.parts["train"])
        if self.balances_sites:
            train = self.parts["train"]
            balanced = fingerprint([self.config.balance, classes_of(train).tolist(), train.rows["source"].tolist()])
        framing = self.lungs and self.lungs.framing.model_dump()
        building = {} if self.legacy else building_key(self.network)
        return fingerprint(parts | _in_effect({"code": code, "balanced": balanced, "lungs": framing} | building))

    def _preprocessing(self) -> dict[str, Any]:
        """Trimming counts only where some image has margins, as it changes nothing otherwise."""
        is_trimmed = any(set(part.single_images()[0].boxes) - {WHOLE} for part in self.parts.values())
        return self.parts["train"].preprocessing.model_dump() | {"trim_margins": is_trimmed}


def _in_effect(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A setting that is switched off stays out of the key, so that adding one leaves stored stages reusable."""
    values = {
        name: _in_effect(value) if isinstance(value, dict) and name != "init_args" else value
        for name, value in settings.items()
    }
    return {name: value for name, value in values.items() if value or name in FORMAT_1_SETTINGS}
