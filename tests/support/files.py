"""Making the files that users have."""

from pathlib import Path

import numpy as np
from PIL import Image
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset
from scipy.ndimage import gaussian_filter


def picture(seed=0, shape=(40, 48)):
    """uint8 texture that spans black to white, and is unlike that of any other seed."""
    field = gaussian_filter(np.random.default_rng(seed).normal(size=shape), 1.5)
    return np.rint(255 * (field - field.min()) / np.ptp(field)).astype(np.uint8)


def write_pictures(root, names, first_seed=0):
    for seed, name in enumerate(names, first_seed):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture(seed)).save(root / name, "PNG")
    return root


def write_dicom(path: Path, pixels, *, bits=None, preamble=True, compression=None, **tags):
    header = Dataset()
    header.file_meta = FileMetaDataset()
    header.SOPClassUID, header.SOPInstanceUID = uid.SecondaryCaptureImageStorage, uid.generate_uid()
    header.set_pixel_data(pixels, tags.pop("PhotometricInterpretation", "MONOCHROME2"), bits or 8 * pixels.itemsize)
    header.Modality = "DX"
    header.update(tags)
    if compression:
        header.compress(compression)
    path.parent.mkdir(parents=True, exist_ok=True)
    if preamble:
        header.save_as(path, enforce_file_format=True)
    else:
        del header.file_meta
        header.save_as(path, implicit_vr=True, little_endian=True)
    return path


def write_volume(path: Path, voxels, direction=(1, 1, 1), compress=False):
    """`voxels` is (z, y, x), stored mirrored along the axes (x, y, z) whose direction is -1."""
    import SimpleITK

    image = SimpleITK.GetImageFromArray(voxels[:: direction[2], :: direction[1], :: direction[0]])
    image.SetDirection(np.diag(direction).astype(float).ravel().tolist())
    path.parent.mkdir(parents=True, exist_ok=True)
    SimpleITK.WriteImage(image, str(path), compress)
    return path


def item(**tags):
    """One item of a DICOM sequence."""
    dataset = Dataset()
    dataset.update(tags)
    return dataset


def write_values(path: Path, values):
    """A PNG or TIFF in the depth of `values`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(values).save(path)
    return path


def up_to(white, seed=0):
    return np.rint(picture(seed) / 255 * white).astype(np.uint16)


def chest_slice(seed=0):
    """Hounsfield units from -1024 up: air, a body and its lungs."""
    hounsfield = chest_volume(seed, 1, [0])[0]
    return np.where(hounsfield == 40, picture(seed, (64, 64)).astype(np.int16) - 100, hounsfield.clip(-1024))


def lung_window(hounsfield):
    return ((hounsfield.astype(float) + 1350) / 1500).clip(0, 1)


def chest_volume(seed=0, slices=20, lungs=range(5, 15)):
    """Hounsfield units: padding, a body, and in some slices lungs of unequal size."""
    voxels = np.full((slices, 64, 64), -3024, np.int16)
    voxels[:, 6:58, 4:60] = 40
    for z in lungs:
        texture = -950 + picture(1000 * seed + z, (64, 64)).astype(np.int16)
        voxels[z, 12:44, 10:28], voxels[z, 20:50, 36:54] = texture[12:44, 10:28], texture[20:50, 36:54]
    return voxels
