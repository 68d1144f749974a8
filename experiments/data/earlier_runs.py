"""Preventing leaks from an earlier run, whose weights or segmenter a new run starts from.

Images and patients that the earlier run saw are kept out of the new run's validation and test splits.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.samples import class_key
from chestlab.datamodules.snapshot import Snapshot
from chestlab.datamodules.splits.splitting import Split
from chestlab.errors import ChestlabError, Concern, some_of
from chestlab.experiments.config.backbone_card import read_backbone_card
from chestlab.experiments.config.schema import RunConfig
from chestlab.experiments.model.card import has_card
from chestlab.experiments.model.first_weights import weights_file
from chestlab.experiments.store.folder import RunFolder
from chestlab.experiments.store.migrations import may_have_trained_on_validation
from chestlab.experiments.store.stored import StoredRun
from chestlab.experiments.store.trained_on import KNOWN_BY_HASHES, Seen

_HELD_OUT = {"test": "tested", "val": "used for validation"}


class Exposure(NamedTuple):
    """Which images of a new set one earlier run has seen. The arrays have a flag for each row."""

    source: str  # how a message names that run
    seen: np.ndarray  # it trained or validated on the image, or on its group
    trained: np.ndarray  # seen, except where it is known to have been used only for validation
    pretrained_at: list[str] | None = None  # the sites that it trained on, if it made a backbone


@dataclass(frozen=True)
class EarlierRun:
    """A run whose weights or segmenter a new run starts from."""

    path: Path
    source: str  # how a message names it
    seen: Seen
    rows: pd.DataFrame | None  # its splits.csv, if that reliably says which images were only validated on
    pretrained_at: list[str] | None  # as in `Exposure`

    @classmethod
    def read(cls, folder: RunFolder, role: str) -> Self:
        """Read the run in `folder`. Messages will call it by its `role`, such as "the earlier run", and its name.

        Raises:
            ChestlabError: If the run's record of its training images is missing or damaged.
        """
        has_split = (folder / "run.json").is_file() and not may_have_trained_on_validation(folder)
        stored = StoredRun.read(folder) if has_split else None
        source = f"{role} {folder.path.resolve().name}"
        card = read_backbone_card(folder.path)
        return cls(
            folder.path, source, Seen.read(folder), stored.rows if stored else None, card.sites if card else None
        )

    def exposure(self, images: ImageSet, groups: np.ndarray | None) -> Exposure:
        """Return which of `images` this run has seen.

        Args:
            images: The new set.
            groups: The name of each row's group. With None, as in a random split, each image is judged on its own.
        """
        seen = self.seen.images_in(images, groups)
        if groups is not None:
            seen = seen | self.seen.patients_in(images, groups)
        return Exposure(self.source, seen, seen & ~self._only_validated(images.rows, groups), self.pretrained_at)

    def _only_validated(self, rows: pd.DataFrame, groups: np.ndarray | None) -> np.ndarray:
        if self.rows is None:
            return np.zeros(len(rows), bool)
        train, val = (self.rows[self.rows["split"] == name] for name in ("train", "val"))
        validated, trained = (_content(rows).isin(_content(part)) for part in (val, train))
        if groups is None:
            return (validated & ~trained).to_numpy()
        trained |= pd.Index(groups).isin(train["group"])
        return (validated.groupby(groups).transform("any") & ~trained.groupby(groups).transform("any")).to_numpy()


def earlier_runs(config: RunConfig, notices: list[str], snapshot: Snapshot) -> list[EarlierRun]:
    """Return the runs that the checkpoints and the segmenter of a new run come from.

    Args:
        config: The new run's settings.
        notices: Gets a warning for each checkpoint whose training data is unknown.
        snapshot: Remembers the runs, so that each is read once.

    Raises:
        ChestlabError: If a checkpoint does not exist.
    """
    roles: dict[Path, str] = dict.fromkeys(config.checkpoints, "the earlier run")
    if config.data.masks and has_card(config.data.masks):
        roles.setdefault(config.data.masks, "the segmenter's run")
    runs = []
    for path, role in roles.items():
        weights_file(path)
        folder = next((RunFolder(one) for one in [path, *path.parents[:3]] if Seen.is_in(RunFolder(one))), None)
        if folder:
            runs.append(snapshot.once([role, str(folder.path)], partial(EarlierRun.read, folder, role)))
        else:
            notices.append(Concern("Nothing records what the checkpoint was trained on. It may have seen test images."))
    if any(run.seen.hashes for run in runs):
        notices.append(KNOWN_BY_HASHES)
    return runs


def with_unseen_held_out_sets(split: Split, exposures: Sequence[Exposure], test_is_fixed: bool) -> Split:
    """Keep what earlier runs saw out of the test set, and what they trained on out of the validation set.

    Such groups move to the training set, and groups from there take their place as far as they may.

    Args:
        split: The split as it would be without the earlier runs.
        exposures: Which of its images each earlier run has seen.
        test_is_fixed: Whether the test set is given, a fold or a site. It then only shrinks, and what it loses is
            not used.

    Returns:
        The corrected split, with notices that say what moved.

    Raises:
        ChestlabError: If a class has no images left for testing or for validation.
    """
    rows = split.images.with_one_label().rows
    before, unit = rows["split"], rows["id" if split.kind == "random" else "group"]
    barred = {
        "test": np.any([one.seen for one in exposures], axis=0),
        "val": np.any([one.trained for one in exposures], axis=0),
    }
    after = before.mask(barred["test"] & (before == "test"), "unused" if test_is_fixed else "train")
    after = after.mask(barred["val"] & (before == "val"), "train")
    for label in rows["label"].value_counts().index[::-1]:  # the rarest class has the first choice
        after = _refilled(before, after, unit, rows["label"] == label, barred, test_is_fixed)

    # A finding need not be in every split: one that is too rare is not scored.
    kinds = rows["label"] + " " if split.images.table.label_kind.are_classes else pd.Series("", rows.index)
    for name, purpose in _HELD_OUT.items():
        if lost := sorted(set(kinds[before == name]) - set(kinds[after == name])):
            sources = " and ".join(one.source for one in exposures)
            raise ChestlabError(
                f"{sources[0].upper()}{sources[1:]} trained on every {lost[0]}image or patient that could be "
                f"{purpose}. Add images of new patients, or use that run's seed and split settings."
            )
    notices = [notice for one in exposures for notice in _notices(split, one, test_is_fixed)]
    return replace(split, images=split.images.assign(split=after), notices=[*split.notices, *notices])


def _refilled(
    before: pd.Series,
    after: pd.Series,
    unit: pd.Series,
    of_class: pd.Series,
    barred: dict[str, np.ndarray],
    test_is_fixed: bool,
) -> pd.Series:
    """Refill the held-out splits from one class's training groups. Each group goes to the split that is emptier."""
    names = ["val"] if test_is_fixed else ["test", "val"]
    wanted = {name: count for name in names if (count := (of_class & (before == name)).sum())}
    held = {name: (of_class & (after == name)).sum() for name in wanted}
    allowed = {name: set(unit[~barred[name]]) for name in wanted}
    sizes, moves = unit[of_class & (after == "train")].value_counts(sort=False), {}
    # Groups that can only validate go first, which leaves the unseen ones for the test set.
    for one, size in sorted(sizes.items(), key=lambda item: item[0] in allowed.get("test", ())):
        if takers := [name for name in wanted if held[name] < wanted[name] and one in allowed[name]]:
            taker = min(takers, key=lambda name: held[name] / wanted[name])
            moves[one] = taker
            held[taker] += size
    after = unit.map(moves).fillna(after) if moves else after
    if held.get("val") == 0 and not test_is_fixed:  # every unseen group is in the test set, so the two share them
        after = after.mask(unit.isin(unit[of_class & (after == "test")].unique()[1::2]), "val")
    return after


def _notices(split: Split, exposure: Exposure, test_is_fixed: bool) -> list[str]:
    """Describe what moved. The words are the same for every fold, so that a run with folds shows each notice once."""
    splits, level, notices = split.images.rows["split"].to_numpy(), split.images.level, list[str]()
    if (exposure.seen & (splits == "test")).any():
        seen, whole = (exposure.seen[splits == "test"], "given test") if split.given else (exposure.seen, "set's")
        notice = (
            f"Kept out of the test set, as {exposure.source} trained or chose on them or their patients: "
            f"{seen.sum()} of the {whole} {len(seen)} {level}s ({seen.mean():.0%})."
        )
        notices.append(Concern(notice) if test_is_fixed else notice)
    if (exposure.trained & (splits == "val")).any():
        notices.append(f"Kept out of the validation set: the {level}s and patients that {exposure.source} trained on.")
    return notices + _seen_sites(split, exposure)


def _seen_sites(split: Split, exposure: Exposure) -> list[str]:
    """Return a warning if pretraining saw a test site, as told by the site's name or by some of its images."""
    if exposure.pretrained_at is None:
        return []
    rows, known = split.images.rows, set(map(class_key, exposure.pretrained_at))
    sites = rows["source"].replace("", "this set")
    is_known = sites.isin(sites[exposure.trained]) | sites.map(class_key).isin(known)
    if not (seen := sorted(set(sites[is_known & (rows["split"] == "test")]))):
        return []
    return [
        Concern(
            f"The backbone or the segmenter of {exposure.source} saw other images of {some_of(seen)}, so the figures "
            "there do not show how the model does at a hospital that it never saw."
        )
    ]


def _content(rows: pd.DataFrame) -> pd.Series:
    """Each id without the number that tells identical files apart."""
    return rows["id"].str.replace(r"^(img-\w+)-\d+$", r"\1", regex=True)
