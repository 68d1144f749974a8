"""`Step`, which is a stage as planned for one run, and the key by which its output is resumed and reused."""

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
    """How a step's images are cropped to the lungs: the step that provides the segmenter, and the framing."""

    segmenter: "Step"
    framing: Framing


@dataclass(frozen=True, eq=False)
class Step:
    """One planned piece of work, with its own folder under `stages/`. It is never given test images.

    Attributes:
        name: The name of its folder.
        stage: The stage that runs it, with any changes for its node applied.
        config: The run's settings.
        precision: The training precision, with `auto` resolved.
        network: The settings of its network.
        parts: Its training and validation images, by split.
        classes: The names of its network's outputs.
        starts: For a backbone's name, the step that pretrained it.
        source: The step whose whole output this one continues from.
        done: Its done.json, if it has finished in the run that is being resumed.
        lungs: How `parts` are cropped to the lungs when it runs.
        legacy: Whether networks are built as in an older format; see `migrations.has_legacy_networks`.
        probe: Whole images that are only used to monitor training, and so are not part of the key.
    """

    name: str
    stage: Stage
    config: RunConfig
    precision: str
    network: NetworkSettings
    parts: dict[str, ImageSet]
    classes: list[str]
    starts: dict[str, "Step"] = field(default_factory=dict)
    source: "Step | None" = None
    done: dict[str, Any] = field(default_factory=dict)
    lungs: Lungs | None = None
    legacy: bool = False
    probe: ImageSet | None = None

    @property
    def inputs(self) -> list["Step"]:
        """The steps whose output this one reads."""
        others = filter(None, [self.source, self.lungs and self.lungs.segmenter])
        return list(dict.fromkeys([*self.starts.values(), *others]))

    @property
    def seed(self) -> int:
        """The step's own seed, derived from the run's seed and the step's name."""
        return int(fingerprint([self.config.seed, self.name]), 16) % 2**31

    @cached_property
    def target(self) -> Target:
        """What a stage that learns labels is to predict: the choices of one node, or the labels of a second set."""
        return TARGETS[self.parts["train"].table.label_kind.name].flat(self.classes)

    @cached_property
    def balances(self) -> bool:
        """Whether the classes are imbalanced and the step should give them equal weight."""
        return self.config.balance and self.stage.learns_labels and is_imbalanced(self.parts["train"])

    @cached_property
    def balances_sites(self) -> bool:
        """Whether there are several sites and the step should give them equal weight."""
        return self.config.balance_sites and self.stage.learns_labels and has_several_sites(self.parts["train"])

    @cached_property
    def strata(self) -> Strata | None:
        """The classes and sites that get equal weight among the training images, or None if nothing is balanced."""
        return strata_of(self.parts["train"], self.config.balance, self.config.balance_sites)

    @cached_property
    def weights_hash(self) -> str | None:
        """The hash of the local weights that the network starts from, or None if there are none."""
        return weights_hash(self.network)

    @cached_property
    def key(self) -> str:
        """The key of the step's output.

        A finished step keeps its recorded key, unless the key of an input has changed.
        """
        if self.done and list(self.done["inputs"].values()) == [step.key for step in self.inputs]:
            return self.done["key"]
        return self.key_as_new

    @cached_property
    def key_as_new(self) -> str:
        """The key that the step would get if it ran now."""
        return self.key_from(self.precision, [step.key for step in self.inputs])

    def key_from(self, precision: str, inputs: list[str]) -> str:
        """Return a hash of everything that determines the step's output. No path enters it.

        Args:
            precision: The training precision.
            inputs: The keys of the steps whose output it reads.
        """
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
    """Drop the settings that are switched off, so that adding a new setting does not change existing keys."""
    values = {
        name: _in_effect(value) if isinstance(value, dict) and name != "init_args" else value
        for name, value in settings.items()
    }
    return {name: value for name, value in values.items() if value or name in FORMAT_1_SETTINGS}
