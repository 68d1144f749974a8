"""Inferring one grey scale for a set's files that do not state theirs, and handling a file that does not fit it."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from chestlab.datamodules.readers.decoded_image import Preprocessing, apply_window
from chestlab.datamodules.readers.evidence import AIR, BONE, OVERSHOOT, Evidence

SCALE_SETTINGS = {"white_levels", "ct_offset"}

_ANOTHER_DEPTH = 16  # an image this many times darker than white would keep only 16 grey levels
_RARE = 0.02  # a smaller share of bright files gets its own white level, so as not to darken all the others
_BELOW_AIR = -1100


class Scale(NamedTuple):
    """A mapping from a file's values to grey: linear from `black` to `white`, or else through the CT window."""

    black: float = 0
    white: float = 1
    ct_offset: float | None = None  # if set, the CT window applies, and `black` and `white` do not
    note: str = ""  # for `Notes`

    def apply(self, values: np.ndarray, preprocessing: Preprocessing) -> np.ndarray:
        """Return `values` as float32 in [0, 1]. The CT window is that of `preprocessing`."""
        if self.ct_offset is not None:
            hounsfield = values.astype(np.float32) - self.ct_offset
            return apply_window(hounsfield, preprocessing.window_level, preprocessing.window_width)
        if self.black:
            return apply_window(values, (self.black + self.white) / 2, (self.white - self.black) or 1)
        return (values / (255 if values.dtype == np.uint8 else self.white)).clip(0, 1).astype(np.float32)


def has_scale(preprocessing: Preprocessing) -> bool:
    """Return whether `preprocessing` sets a grey scale, by `white_levels` or `ct_offset`."""
    return preprocessing.white_levels is not None or preprocessing.ct_offset is not None


def infer_scale(evidence: Iterable[Evidence | None], preprocessing: Preprocessing) -> tuple[Preprocessing, list[str]]:
    """Infer the grey scale of a set, unless the settings already give one.

    Args:
        evidence: What `examine` found in each file.
        preprocessing: The user's settings.

    Returns:
        The settings with the scale filled in, and notices that say what was inferred.
    """
    if has_scale(preprocessing):
        return preprocessing, []
    files = [one for one in evidence if one and not one.blank]
    offset = _common_offset(files)
    others = [one for one in files if one.kind == "unsigned" and (offset is None or not _fits_ct(one, offset))]
    levels = _white_levels(others)
    notices = []
    if offset is not None:
        notices.append(
            f"Files that do not state their grey scale look like CT stored as Hounsfield units + {offset:g}, and go "
            "through the CT window. Set data.ct_offset to another offset, or data.white_levels if they are not CT."
        )
    if levels:
        whites = " or ".join(f"{level:g}" for level in levels)
        if len(levels) > 1:
            whites += ", whichever fits a file"
        notices.append(
            f"Where a file does not state its grey scale ({len(others):,} in all), white was taken to be {whites}. "
            "Set data.white_levels to change that, or data.ct_offset if these are CT."
        )
    return preprocessing.model_copy(update={"white_levels": levels or None, "ct_offset": offset}), notices


def choose_scale(evidence: Evidence | None, preprocessing: Preprocessing) -> Scale:
    """Return the scale for a file with this `evidence`.

    It is the scale of `preprocessing` if the file fits that. Otherwise the image would turn white or black, so the file
    gets a scale of its own and a note.
    """
    if evidence is None:
        return Scale()
    offset = preprocessing.ct_offset
    if evidence.kind == "hounsfield" or (evidence.kind == "signed" and offset == 0):
        note = "Read {files} as Hounsfield units, though much is denser than bone and turns white. Is it CT?"
        return Scale(ct_offset=0, note=note if evidence.upper_quartile > BONE else "")
    if evidence.kind == "signed":
        note = (
            "Stretched {files} with negative values from each one's darkest to its brightest. "
            "Set data.ct_offset to 0 if the values are Hounsfield units."
        )
        return Scale(evidence.black, evidence.white, note=note)
    if offset is not None and _fits_ct(evidence, offset):
        note = f"With data.ct_offset {offset:g}, there is nothing but air in {{files}}."
        is_all_air = evidence.bright - offset < AIR and not evidence.blank
        return Scale(ct_offset=offset, note=note if is_all_air else "")
    if evidence.ct_offset is not None and (evidence.kind == "ct" or not preprocessing.white_levels):
        note = f"Read {{files}} as Hounsfield units + {evidence.ct_offset:g}, which is not what data.ct_offset says."
        return Scale(ct_offset=evidence.ct_offset, note=note)
    return Scale(ct_offset=0) if evidence.kind == "ct" else _from_black_to_white(evidence, preprocessing)


def _from_black_to_white(evidence: Evidence, preprocessing: Preprocessing) -> Scale:
    levels = sorted(preprocessing.white_levels or [])
    white = next((level for level in levels if evidence.bright <= level * OVERSHOOT), None)
    if white is None or (is_of_lower_depth(evidence, white) and not evidence.blank):
        known = ", ".join(f"{level:g}" for level in levels)
        setting = f"data.white_levels is {known}" if levels else f"data.ct_offset is {preprocessing.ct_offset or 0:g}"
        note = (
            f"Took white to be {evidence.white:g} in {{files}}: "
            f"the values lie far outside the grey scale in use ({setting})."
        )
        return Scale(white=evidence.white, note=note if has_scale(preprocessing) else "")
    if evidence.bright > white:
        note = f"The brightest parts of {{files}} lie above {white:g} (data.white_levels), and were cut off at white."
    elif evidence.ct_offset is not None:
        note = f"White is {white:g} in {{files}} too; if that is CT, set data.ct_offset to {evidence.ct_offset:g}."
    else:
        note = ""
    return Scale(white=white, note=note)


def _fits_ct(evidence: Evidence, offset: float) -> bool:
    return evidence.upper_quartile - offset <= BONE and evidence.bright - offset >= _BELOW_AIR


def is_of_lower_depth(evidence: Evidence, white: float) -> bool:
    """Return whether the file with this `evidence` has far fewer bits than the level `white` implies."""
    return evidence.bright * _ANOTHER_DEPTH <= white and evidence.white < white


def _common_offset(files: list[Evidence]) -> float | None:
    """Return the CT offset of the set, if at least half of the files without a stated scale look like CT."""
    votes = Counter(one.ct_offset for one in files if one.ct_offset is not None)
    against = sum(one.kind == "unsigned" and one.ct_offset is None for one in files)
    if votes and votes.total() >= against:
        return float(max(sorted(votes), key=votes.__getitem__))
    kinds = Counter(one.kind for one in files)
    # Signed files are then CT slices that show no air.
    return 0.0 if 0 < kinds["signed"] <= kinds["hounsfield"] else None


def _white_levels(files: list[Evidence]) -> list[float]:
    """Return one white level for each clearly different bit depth among the files, lowest first."""
    levels: list[float] = []
    while files:
        white = max(one.white for one in files)
        levels.insert(0, white)
        rest = [one for one in files if is_of_lower_depth(one, white)]
        darker = [one for one in files if one.white < white]
        files = darker if len(files) - len(darker) < _RARE * (len(files) - len(rest)) else rest
    return levels
