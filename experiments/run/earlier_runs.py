"""Keeping what an earlier run trained on out of the test set of a run that starts from its weights."""

from dataclasses import replace
from functools import reduce
from operator import or_

import numpy as np

from chestlab.datamodules.splits import Split
from chestlab.errors import ChestlabError, Concern
from chestlab.experiments.config.schema import RunConfig
from chestlab.experiments.inference.card import has_card
from chestlab.experiments.run.first_weights import weights_file
from chestlab.experiments.run.folder import RunFolder
from chestlab.experiments.run.trained_on import Seen


def seen_earlier(config: RunConfig, notices: list[str]) -> Seen | None:
    """What the runs saw whose weights `config` names, be it as a folder or as a file in one."""
    seen, masks = [], config.data.masks
    for path in config.checkpoints + ([masks] if masks and has_card(masks) else []):
        weights_file(path)
        folder = next((RunFolder(one) for one in [path, *path.parents[:3]] if Seen.is_in(RunFolder(one))), None)
        if folder:
            seen.append(Seen.read(folder))
        else:
            notices.append(Concern("Nothing records what the checkpoint was trained on. It may have seen test images."))
    return reduce(or_, seen) if seen else None


def with_unseen_test_set(split: Split, seen: Seen, is_fixed: bool) -> Split:
    """Test groups that were seen change sides with unseen ones. Where the test set `is_fixed`, they go unused."""
    images = split.images
    rows, groups = images.rows, images.rows["group"].to_numpy()
    if split.kind == "random":
        known, unit = seen.pictures_in(images, None), rows["id"]
    else:
        known, unit = seen.pictures_in(images, groups) | seen.patients_in(images, groups), rows["group"]
    leaks = known & (rows["split"] == "test")
    if not leaks.any():
        return split
    sides = rows["split"].mask(leaks, "unused" if is_fixed else "train")
    for label, wanted in rows["label"][rows["split"] == "test"].value_counts().items():
        of_class = rows["label"] == label
        spare = unit[of_class & ~known & (sides == "train") & (not is_fixed)].value_counts(sort=False)
        missing = wanted - (of_class & (sides == "test")).sum()
        sides = sides.mask(unit.isin(spare.index[spare.cumsum() - spare < missing]), "test")
        if not (of_class & (sides == "test")).any():
            raise ChestlabError(
                f"The run that the weights come from trained on every {label} image or patient that could be tested. "
                "Add images of new patients, or use that run's seed and split settings."
            )
    notice = f"Kept out of the test set, as the earlier run trained on them or their patients: {np.sum(leaks)} images."
    return replace(split, images=images.assign(split=sides), notices=[*split.notices, notice])
