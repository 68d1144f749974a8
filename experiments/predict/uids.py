"""The UIDs by which an answer is joined to its study in a PACS. They identify a patient, so `--uids` must ask."""

from collections.abc import Sequence
from pathlib import Path

import pydicom

from chestlab.datamodules.readers import is_dicom
from chestlab.experiments.predict.inputs import Item

UID_COLUMNS = {"study_uid": "StudyInstanceUID", "series_uid": "SeriesInstanceUID", "instance_uid": "SOPInstanceUID"}


def uids_of(items: Sequence[Item]) -> list[str]:
    """Return the cells of `UID_COLUMNS` for a row that stands for `items`, which are an image or a scan's slices.

    A cell is empty unless they are DICOM and have that UID in common. So a scan of several files has no instance UID.
    """
    paths = {item.path.rpartition("#")[0] if item.slice >= 0 else item.path for item in items if item.relative}
    files = filter(is_dicom, map(Path, paths))  # an array has no relative path
    tags = list(UID_COLUMNS.values())
    headers = [pydicom.dcmread(file, force=True, stop_before_pixels=True, specific_tags=tags) for file in files]
    found = ({str(header.get(tag) or "") for header in headers} for tag in tags)
    return [values.pop() if len(values) == 1 else "" for values in found]
