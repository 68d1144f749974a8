import numpy as np
import pytest
import SimpleITK

from chestlab.datamodules.masks.finding import Mask
from chestlab.datamodules.masks.reading import read_masks
from chestlab.errors import ChestlabError
from tests.support.files import chest_volume, item, write_dicom

VOXELS = chest_volume()
LUNGS = ((VOXELS < -500) & (VOXELS > -1000)).astype(np.uint8)
LUNGS[5, :30] = 0  # so that the feet can be told from the head
SPACING, ORIGIN = (0.7, 0.7, 3), (-20, -25, -100)


def placed(voxels, spacing=SPACING, origin=ORIGIN, direction=(1, 1, 1)):
    image = SimpleITK.GetImageFromArray(voxels)
    image.SetSpacing(spacing)
    image.SetOrigin(origin)
    image.SetDirection(np.diag(direction).astype(float).ravel().tolist())
    return image


def read(folder, mask, scan=None):
    SimpleITK.WriteImage(mask, folder / "mask.nii")
    SimpleITK.WriteImage(placed(VOXELS), folder / "scan.nii")
    found = Mask(scan or folder / "scan.nii", (folder / "mask.nii",))
    return np.array(list(read_masks([found] * len(VOXELS), range(len(VOXELS)))))


FITTING = {
    "thinner": placed(LUNGS.repeat(2, axis=0), (0.7, 0.7, 1.5), (-20, -25, -100.75)),
    "turned": SimpleITK.DICOMOrient(placed(LUNGS), "RIA"),
    "cropped": placed(LUNGS)[10:54, 12:50, 5:15],
    "padded": SimpleITK.ConstantPad(placed(LUNGS), (4, 4, 4), (2, 2, 2)),
    "without spacing and origin": SimpleITK.GetImageFromArray(LUNGS),
    "inverted": placed(1 - LUNGS),
    "probabilities": placed(0.02 + 0.9 * LUNGS),
}
UNFITTING = {
    "swapped axes": placed(LUNGS.transpose(2, 1, 0).copy()),
    "lost affine": placed(LUNGS, (1, 1, 1), (0, 0, 0), (-1, -1, 1)),
    "thinner, but with the scan's spacing": placed(LUNGS.repeat(2, axis=0)),
    "cut off": placed(LUNGS[:10]),
    "another scan's": placed(LUNGS, origin=(-20, -25, -70)),
}


@pytest.mark.parametrize("name", FITTING)
def test_a_mask_volume_is_laid_onto_its_scan(tmp_path, name):
    assert np.array_equal(read(tmp_path, FITTING[name]), LUNGS)


@pytest.mark.parametrize("name", UNFITTING)
def test_a_mask_volume_that_does_not_fit_is_named(tmp_path, name):
    with pytest.raises(ChestlabError, match=r"mask\.nii does not fit its scan scan\.nii: .* the scan has 64x64x20"):
        read(tmp_path, UNFITTING[name])


def test_a_mask_volume_follows_dicom_frames_that_start_at_the_head(tmp_path):
    frames = [item(PlanePositionSequence=[item(ImagePositionPatient=[0, 0, -z])]) for z in range(len(VOXELS))]
    scan = write_dicom(tmp_path / "scan.dcm", VOXELS[::-1].copy(), PerFrameFunctionalGroupsSequence=frames)
    assert np.array_equal(read(tmp_path, placed(LUNGS), scan), LUNGS[::-1])
    with pytest.raises(ChestlabError, match=r"has 40 slices, but scan\.dcm has 20"):
        read(tmp_path, FITTING["thinner"], scan)
