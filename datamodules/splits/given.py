"""Keeping the split that comes with the data, without its leaks."""

import numpy as np
import pandas as pd

from chestlab.datamodules.splits.assigning import Assign
from chestlab.errors import Concern, some_of

_FEW_FOR_VALIDATION = 10  # images per class


def without_leaks(rows: pd.DataFrame, notices: list[str]) -> np.ndarray:
    """Return the given split of each of `rows`, with `unused` for those that would leak or have no split.

    A group that is in several splits keeps only its rows in the last of train, val and test, so the test set stays
    whole. What was left unused is appended to `notices`.
    """
    rank = rows["split"].map({"": -1, "train": 0, "val": 1, "test": 2})
    leaks = (rank >= 0) & (rank < rank.groupby(rows["group"]).transform("max"))
    if leaks.any():
        notices.append(
            Concern(
                f"The given split leaks. Left unused, for sharing a patient or an image with the validation or test "
                f"set: {leaks.sum()} images ({some_of(rows['path'][leaks], 3)})."
            )
        )
    if (rank < 0).any():
        notices.append(f"Left unused, as the given split does not list them: {(rank < 0).sum()} images.")
    return rows["split"].mask(leaks | (rank < 0), "unused").to_numpy(object, copy=True)


def completed_for_each_set(
    rows: pd.DataFrame, sets: pd.Series, shares: dict[str, float], assign: Assign, notices: list[str]
) -> pd.Series:
    """Where some of several sets come with a split, give every set the splits that it is missing.

    Otherwise a set without one would go unused, and the figures would hold only for the sets that have a test set.

    Args:
        rows: The images' rows, with `split`, `group` and `label`.
        sets: Each row's set.
        shares: The shares of `train`, `val` and `test`.
        assign: Divides groups by their shares.
        notices: A list to which any notice is appended.

    Returns:
        The split of each row.
    """
    split = rows["split"].mask((rows["split"] == "").groupby(sets).transform("all"), "train")
    missing = split.groupby(sets).agg(
        lambda own: " and ".join(name for name in ("val", "test") if name not in set(own))
    )
    # A group that is already held out in one set goes to the same split in the others, or it would leak.
    for names, members in missing[missing != ""].groupby(missing):
        held_out = split.where(split.isin(["val", "test"])).groupby(rows["group"]).transform("first")
        pool = sets.isin(members.index) & (split == "train")
        split = split.mask(pool & (rows["split"] == "") & held_out.notna(), held_out)
        if (pool := pool & held_out.isna()).any():
            splits = ["train", *str(names).split(" and ")]
            parts = assign(rows["group"][pool], rows["label"][pool], [shares[name] for name in splits])
            split[pool] = np.array(splits)[parts]
            # It says "labelled" because pretraining later moves unlabelled images back to the training set.
            sources = f"any labelled images of {some_of(members.index)}"
            notices.append(f"The given splits are kept, and {names} images are drawn from {sources}.")
    return split


def keep_given(rows: pd.DataFrame, shares: dict[str, float], assign: Assign, notices: list[str]) -> np.ndarray:
    """Return the given split without its leaks, taking a missing validation or test set from the training set.

    Args:
        rows: The images' rows, with `split`, `group`, `label` and `path`.
        shares: The shares of `train`, `val` and `test`.
        assign: Divides groups by their shares.
        notices: A list to which any notice is appended.

    Returns:
        `train`, `val`, `test` or `unused` for each row.
    """
    splits = without_leaks(rows, notices)
    missing = [name for name in ("val", "test") if name not in set(rows["split"])]
    if missing and (pool := splits == "train").any():
        notices.append(f"The given split has no {' or '.join(missing)} set, so one is taken from its training set.")
        names = ["train", *missing]
        parts = assign(rows["group"][pool], rows["label"][pool], [shares[name] for name in names])
        splits[pool] = np.array(names)[parts]
    validated = rows["label"][splits == "val"].value_counts()
    if "val" not in missing and len(validated) and validated.min() < _FEW_FOR_VALIDATION:
        notices.append(
            Concern(
                f"The given validation set is tiny, with {validated.min()} images of {validated.idxmin()}, so the "
                "chosen epoch, calibration and threshold are unreliable. To split afresh: --split.use_given false"
            )
        )
    return splits
