"""`Model`, which is everything between an image and its prediction, and its folder of safetensors and JSON."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Self, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from chestlab.component import reading_stored
from chestlab.datamodules.splits.splitting import Split
from chestlab.errors import ChestlabError
from chestlab.experiments.model.card import CARD, LungsCard, ModelCard, find_card, read_card
from chestlab.experiments.model.encoding import Encoding, mostly
from chestlab.experiments.model.executor import Executor
from chestlab.experiments.model.features import network_digest, view_digest
from chestlab.experiments.model.guard import Guard
from chestlab.experiments.model.node import NodeModel
from chestlab.experiments.model.opacity import lung_opacity
from chestlab.experiments.model.target import Answers, Rule, Target
from chestlab.experiments.store.folder import WEIGHTS
from chestlab.experiments.store.migrations import current_weights
from chestlab.lightning_modules.networks.lung_finder import LungFinder
from chestlab.lightning_modules.networks.lung_view import LungView
from chestlab.lightning_modules.networks.pooling import ScanPooling
from chestlab.lightning_modules.networks.transfer import load_weights, read_weights, save_weights
from chestlab.storage import FORMAT, write_json

T = TypeVar("T")

NO_GUARD = "This model is from chestlab 0.1.0 and has no guard, so it cannot mark unfamiliar images."
_CHEST_MODALITIES = ("CT", "X-ray")


class Model(nn.Module):
    """A whole trained model: segmenters, networks, heads, calibration, decision rule and guards.

    `forward` maps images of shape (B, 1, size, size) in [0, 1] to the tensors in `output_names`. For a model of scans,
    the images are the slices of one scan, and each output has one row.

    `forward` is `encode` followed by `conclude`. Prediction calls the two separately, so that it can stream a scan.
    Scoring calls `conclude` on features from a `FeatureStore`.

    Args:
        card: The model's description.
        nodes: One node for each decision of the class tree, repeated for each member of an ensemble.
        guards: The guards that flag unfamiliar images, one for each site that the model knows.
        views: The modules that crop images to the lungs.
    """

    def __init__(
        self, card: ModelCard, nodes: Sequence[NodeModel], guards: Sequence[Guard] = (), views: Sequence[LungView] = ()
    ) -> None:
        super().__init__()
        self.card, self.target = card, card.target
        self.nodes = list(nodes)  # member by member, each in the order of `target.tree.decisions`
        self.decisions, self.guards = nn.ModuleList(nodes), nn.ModuleList(guards)
        self.views = nn.ModuleList(views)
        self.hierarchy = self.target.decision()
        self.eval()

    @classmethod
    def assemble(
        cls,
        target: Target,
        split: Split,
        nodes: Sequence[NodeModel],
        recipe: str,
        views: Sequence[LungView | None] = (),
    ) -> Self:
        """Build a model from newly trained nodes.

        Identical networks, such as frozen ones, and identical views are shared.

        Args:
            target: What the model predicts.
            split: The split that it was trained on.
            nodes: Its nodes, in the order that `Model` takes.
            recipe: The name of the recipe.
            views: Each node's lung view, or None where it takes whole images.
        """
        networks, distinct = dict[str, nn.Module](), {view_digest(view): view for view in views if view}
        for node, view in zip_longest(nodes, views):
            node.card = node.card.model_copy(update={"lungs": view and list(distinct).index(view_digest(view))})
            node.add_module("network", networks.setdefault(network_digest(node.network), node.network))
        card = ModelCard(
            recipe=recipe,
            classes=target.classes,
            positive=target.positive,
            kind=target.kind,
            level=split.images.level,
            tree=target.tree.to_list(),
            preprocessing=split.images.preprocessing,
            split=split.description,
            random_split=split.kind == "random",
            synthetic=split.images.table.synthetic,
            lungs=[LungsCard(segmenter=view.finder.size, framing=view.framing) for view in distinct.values()],
            nodes=[node.card for node in nodes],
        )
        return cls(card, nodes, views=list(distinct.values()))

    @property
    def output_names(self) -> list[str]:
        """The names of the tensors that `forward` returns, which are fields of `Answers`."""
        return self.target.output_names(has_guard=bool(self.guards))

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        conclude = self.conclude_scan if self.card.level == "scan" else self.conclude
        answers = conclude(self.encode(images))
        return tuple(getattr(answers, name) for name in self.output_names)

    def encode(self, images: Tensor) -> Encoding:
        """Return the features and flags of `images` (B, 1, size, size). A network that nodes share runs once."""
        framed, sources, own = [view(images) for view in self.views], self.sources, {}
        for source in dict.fromkeys(sources):
            node = self.nodes[source]
            own[source] = node.features(images if node.card.lungs is None else framed[node.card.lungs][0])
        lungs = [log_odds for _, log_odds in framed]
        marked, opacity = self.screen(images, lungs)
        return Encoding([own[source] for source in sources], marked, opacity, lungs)

    def encode_batches(
        self, batches: Iterable[tuple[T, np.ndarray]], executor: Executor
    ) -> Iterator[tuple[T, Encoding]]:
        """Encode `batches` of a tag and uint8 pixels (B, size, size) on `executor`. Yield each tag and encoding."""

        def as_tensors(model: Model, images: Tensor) -> list[Tensor]:
            features, marked, opacity, lungs = model.encode(images)
            return [marked, cast(Tensor, opacity), *features, *lungs]

        for tag, (marked, opacity, *rest) in executor.stream(self, as_tensors, batches):
            yield tag, Encoding(rest[: len(self.nodes)], marked, opacity, rest[len(self.nodes) :])

    def screen(self, images: Tensor, lungs: Sequence[Tensor] | None = None) -> tuple[Tensor, Tensor]:
        """Run the guards and segmenters, without the networks.

        An image is flagged if every guard flags it, or if most segmenters find no plausible lungs. An adapted model has
        a guard for each site, so it accepts what any of them accepts.

        Args:
            images: Shape (B, 1, size, size).
            lungs: The segmenters' log odds, if they have been computed already.

        Returns:
            `Encoding.marked` and `Encoding.opacity`.
        """
        opacity = torch.zeros_like(images[:, 0, 0, 0])
        if not self.guards:
            return opacity.bool(), opacity
        marked = torch.stack([guard(images) for guard in self.guards]).amin(dim=0) > 0
        if finders := [cast(LungView, view).finder for view in self.views]:
            lungs = lungs or [finder(images) for finder in finders]
            votes = [finder.is_implausible(one) for finder, one in zip(finders, lungs, strict=True)]
            marked = marked | (torch.stack(votes).float().mean(dim=0) > 0.5)
            opacity = lung_opacity(images, (lungs[0] > 0).float())
        return marked, opacity

    def with_other_modalities(self, marked: Tensor, stated: Iterable[str]) -> Tensor:
        """Return `marked`, with each image also flagged whose `stated` modality the model was not trained on."""
        return marked | marked.new_tensor(list(map(self.is_other_modality, stated)))

    def is_other_modality(self, stated: str) -> bool:
        """Return whether a file's `stated` modality is one that the model was not trained on. Empty text is not."""
        return bool(stated) and stated not in (self.card.modalities or _CHEST_MODALITIES)

    def conclude(self, encoding: Encoding, precise: bool = False) -> Answers:
        """Return an answer for each row of `encoding`. `precise` uses float64, so that confident answers do not tie."""
        logits = [node.decide(one) for node, one in zip(self.nodes, encoding.features, strict=True)]
        if precise:
            logits = [one.double() for one in logits]
        answers, marked = self.answer(self.pool(logits)), encoding.marked
        if encoding.opacity is not None and self.card.opacity_limits:
            limits = torch.tensor(self.card.opacity_limits, dtype=encoding.opacity.dtype, device=marked.device)
            marked = marked | (encoding.opacity > limits[self.target.kind_of(answers.predicted)])
        return answers._replace(unfamiliar=marked if self.guards else None)

    def conclude_scan(self, slices: Encoding) -> Answers:
        """Return one answer for the encoded `slices` of a scan. A model of single slices averages its probabilities."""
        pairs, marked = list(zip(self.nodes, slices.features, strict=True)), mostly(slices.marked)
        if self.card.level == "scan":
            pooled = [cast(nn.Module, node.network.pooling)(one[None]) for node, one in pairs]
            return self.conclude(Encoding(pooled, marked))
        logits = [self.target.averaged(one[:, None]) for one in self.pool([node.decide(one) for node, one in pairs])]
        return self.answer(logits)._replace(unfamiliar=marked if self.guards else None)

    def slice_weights(self, features: Sequence[Tensor]) -> Tensor:
        """Return each slice's weight in its scan's pooling, from each node's `features`, averaged over the nodes."""
        poolings = (node.network.pooling or ScanPooling("mean", 0) for node in self.nodes)
        return torch.stack([pooling.weights(one) for pooling, one in zip(poolings, features, strict=True)]).mean(dim=0)

    def view_of(self, place: int) -> LungView | None:
        """Return the lung view of the node with the index `place`, or None if it takes whole images."""
        number = self.nodes[place].card.lungs
        return None if number is None else cast(LungView, self.views[number])

    @property
    def owners(self) -> list[int]:
        """For each node, the index of the first node that has the same network."""
        networks = [node.network for node in self.nodes]
        return [next(place for place, other in enumerate(networks) if other is one) for one in networks]

    @property
    def sources(self) -> list[int]:
        """For each node, the index of the first node that has the same network and view, and so the same features."""
        ways = [(owner, node.card.lungs) for owner, node in zip(self.owners, self.nodes, strict=True)]
        return [ways.index(way) for way in ways]

    def pool(self, logits: Sequence[Tensor]) -> list[Tensor]:
        """Average each node's `logits` over the members of the ensemble, and return the logits of each decision."""
        count = len(self.target.tree.decisions)
        if len(logits) == count:
            return list(logits)
        return [self.target.averaged(torch.stack(list(logits[start::count]))) for start in range(count)]

    def answer(self, logits: Sequence[Tensor]) -> Answers:
        """Turn the `logits` of each decision into probabilities and predictions, by the model's rule."""
        probabilities, predicted = self.hierarchy(logits)
        return self.target.answers(probabilities, predicted, self.card)

    def use_rule(self, rule: Rule | None) -> Self:
        """Switch the model to the decision `rule`, and return it. None keeps the current rule.

        Raises:
            ChestlabError: If the model cannot follow that rule.
        """
        self.target.check_rule(rule)
        return self.amend(rule=rule or self.card.rule)

    def amend(self, **changes: object) -> Self:
        """Apply `changes` to the fields of the model's card, and return the model."""
        self.card = self.card.model_copy(update=changes)
        return self

    def save(self, folder: Path) -> None:
        """Write the weights and model.json into `folder`. A shared network is stored once."""
        shared = {place: owner for place, owner in enumerate(self.owners) if owner != place}
        nodes = [node.card.model_copy(update={"network_of": shared.get(n)}) for n, node in enumerate(self.nodes)]
        self.amend(format=FORMAT, nodes=nodes, guards=len(self.guards))
        save_weights(folder / WEIGHTS, self, leave_out=tuple(f"decisions.{place}.network." for place in shared))
        write_json(folder / CARD, self.card.model_dump(mode="json"))

    @classmethod
    def load(cls, path: Path, trust: bool = False) -> Self:
        """Load a stored model. Nothing is downloaded.

        Args:
            path: A run folder, or a `model` folder.
            trust: Import the user-defined classes that the model names. Without it, no stored name leads to running
                code.

        Raises:
            ChestlabError: If there is no model, it is damaged, or it needs `trust`.
        """
        folder = find_card(path).parent
        card, weights = read_card(folder), read_weights(folder / WEIGHTS)
        size = card.lungs[0].framing.size if card.lungs else card.preprocessing.image_size
        decisions, nodes = card.target.tree.decisions, list[NodeModel]()
        owners = [node.network_of for node in card.nodes]
        if len(owners) % len(decisions) or any(one is not None and one >= n for n, one in enumerate(owners)):
            raise ChestlabError(f"{folder / CARD} is damaged: its tree and its nodes do not match.")
        if {node.lungs for node in card.nodes} != {*(range(len(card.lungs)) or [None])}:
            raise ChestlabError(f"{folder / CARD} is damaged: its segmenters and its nodes do not match.")
        if len(card.opacity_limits) not in (0, card.target.kinds if card.lungs else 0):
            raise ChestlabError(f"{folder / CARD} is damaged: its opacity limits and its classes do not match.")
        for place, node in enumerate(card.nodes):
            if node.network_of is None:
                with reading_stored(path, trust):
                    choices = len(decisions[place % len(decisions)].children) if node.has_output else 0
                    network = node.network.build(size, choices, timm_vit_only=node.timm_vit_only)
            else:
                network, owner = nodes[node.network_of].network, f"decisions.{node.network_of}.network."
                shared = {key.removeprefix(owner): value for key, value in weights.items() if key.startswith(owner)}
                weights |= {f"decisions.{place}.network.{key}": value for key, value in shared.items()}
            nodes.append(NodeModel(network, node))
        views = [LungView(LungFinder(one.segmenter), one.framing) for one in card.lungs]
        model = cls(card, nodes, [Guard() for _ in range(card.guards)], views)
        load_weights(model, current_weights(weights, model, card.format))
        return model
