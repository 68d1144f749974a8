"""Reading a mask volume so that its slices match those of its scan."""

from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from chestlab.datamodules.readers.volume import is_volume, read_grey_volume, read_header, upright
from chestlab.errors import ChestlabError

_LUNA_TRACHEA = 5


class _Grid(NamedTuple):
    """Where a volume's voxels lie in the patient. Axes are in the order x, y, z, and lengths in millimetres."""

    size: np.ndarray
    spacing: np.ndarray
    origin: np.ndarray
    direction: np.ndarray  # (3, 3), with a column for each axis

    @classmethod
    def of(cls, header: Any) -> Self:
        """Return the grid of an ITK image or reader with two to four axes."""
        axes, direction = header.GetDimension(), np.eye(4)
        direction[:axes, :axes] = np.reshape(header.GetDirection(), (axes, axes))
        size, spacing, origin = (*header.GetSize(), 1), (*header.GetSpacing(), 1.0), (*header.GetOrigin(), 0.0)
        return cls(np.array(size[:3]), np.array(spacing[:3]), np.array(origin[:3]), direction[:3, :3])

    def contains(self, other: "_Grid") -> bool:
        """Whether `other` lies within this grid, give or take a voxel of the coarser one."""
        corners = np.array(list(product(*((-0.5, length - 0.5) for length in other.size))))
        points = other.origin + (corners * other.spacing) @ other.direction.T
        offsets = (points - self.origin) @ self.direction
        slack = np.maximum(self.spacing, abs(self.direction.T @ other.direction) @ other.spacing)
        return bool((abs(offsets - (self.size - 1) * self.spacing / 2) <= self.size * self.spacing / 2 + slack).all())

    def __str__(self) -> str:
        size, spacing = ("x".join(f"{value:.5g}" for value in one) for one in (self.size, self.spacing))
        origin = ", ".join(f"{value + 0:.1f}" for value in self.origin)
        axes = "".join(
            ("RAI", "LPS")[int(axis[abs(axis).argmax()] > 0)][abs(axis).argmax()] for axis in self.direction.T
        )
        return f"{size} voxels of {spacing} mm from ({origin}), with axes {axes}"


def read_mask_volume(path: Path, scan: Path) -> np.ndarray:
    """Read a NIfTI or MetaImage mask, and resample it onto its scan if the two have different grids.

    Args:
        path: The mask's file.
        scan: The file of the scan that it belongs to.

    Returns:
        bool (slices, H, W), turned and numbered as the scan's slices are when it is read.

    Raises:
        ChestlabError: If the mask's header does not place it on the scan. The message continues the file's name.
    """
    import SimpleITK

    stored = read_grey_volume(path)
    inside = _foreground(SimpleITK.GetArrayViewFromImage(stored), path.parent.name.casefold().startswith("seg-lungs"))
    mask = SimpleITK.GetImageFromArray(inside.view(np.uint8))
    mask.CopyInformation(stored)
    if is_volume(scan):
        mask = _fitted(mask, _Grid.of(read_header(scan)), scan)
    slices = SimpleITK.GetArrayFromImage(upright(mask)).view(bool)
    return slices if is_volume(scan) or len(slices) == 1 else _in_frame_order(slices, scan)


def _foreground(voxels: np.ndarray, is_luna: bool) -> np.ndarray:
    corners = voxels[np.ix_([0, -1], [0, -1], [0, -1])]
    if voxels.dtype.kind == "f" and (voxels % 1 > 0).any():  # probabilities
        inside = voxels > np.nanmax(voxels) / 2
        return ~inside if (corners > np.nanmax(voxels) / 2).all() else inside
    if corners.min() == corners.max() > 0:  # the background has a number of its own
        if (voxels == corners.max()).all():
            raise ChestlabError(f"has the value {corners.max():g} everywhere, so it outlines nothing")
        return voxels != corners.max()
    return (voxels > 0) & (voxels != _LUNA_TRACHEA) if is_luna else voxels > 0


def _fitted(mask: Any, grid: _Grid, scan: Path) -> Any:
    import SimpleITK

    own = _Grid.of(mask)
    if _has_the_same_slices(own, grid):
        return mask
    if grid.contains(own) or own.contains(grid):  # either may have been cropped
        fitted = SimpleITK.Resample(
            mask,
            size=grid.size.tolist(),
            interpolator=SimpleITK.sitkNearestNeighbor,
            outputOrigin=grid.origin.tolist(),
            outputSpacing=grid.spacing.tolist(),
            outputDirection=grid.direction.ravel().tolist(),
        )
        if (grid.contains(own) and own.contains(grid)) or _is_whole(mask, fitted):
            return fitted
    raise ChestlabError(
        f"does not fit its scan {scan.name}: the mask has {own}, and the scan has {grid}. "
        "Save the mask with the scan's axes, spacing and origin"
    )


def _has_the_same_slices(mask: _Grid, scan: _Grid) -> bool:
    """Whether the mask was saved slice for slice, perhaps at another resolution, or without its spacing or origin."""
    scale = mask.size / scan.size
    return bool(
        np.allclose(mask.direction, scan.direction, atol=0.05)
        and (np.allclose(mask.origin, scan.origin, atol=0.1) or not mask.origin.any())
        and scale[2] == 1
        and np.isclose(scale[0], scale[1], rtol=0.02)
    )


def _is_whole(mask: Any, fitted: Any) -> bool:
    """Whether a mask with another extent than its scan lies on that scan, and is not missing slices."""
    import SimpleITK

    before, after = (SimpleITK.GetArrayViewFromImage(one) for one in (mask, fitted))
    if after.sum() * np.prod(fitted.GetSpacing()) < 0.8 * before.sum() * np.prod(mask.GetSpacing()):
        return False
    # A mask that was cropped to its own box is also narrower than the scan. One that was cut off is only shorter.
    own, grid = _Grid.of(mask), _Grid.of(fitted)
    is_cut_off = not own.contains(grid) and (own.size * own.spacing > 0.98 * grid.size * grid.spacing)[:2].all()
    return not (is_cut_off and before[[0, -1]].any())


def _in_frame_order(slices: np.ndarray, scan: Path) -> np.ndarray:
    """A DICOM file's slices are numbered as it stores them, which need not be from the feet up."""
    import pydicom

    from chestlab.datamodules.readers.dicom_frames import frame_positions

    header = pydicom.dcmread(scan, stop_before_pixels=True) if pydicom.misc.is_dicom(scan) else pydicom.Dataset()
    frames = int(header.get("NumberOfFrames") or 1)
    if frames != len(slices):
        raise ChestlabError(f"has {len(slices)} slices, but {scan.name} has {frames}")
    return slices[np.argsort(np.argsort(frame_positions(header, frames), kind="stable"))]
