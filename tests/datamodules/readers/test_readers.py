import struct
import subprocess
import sys
import zlib

import numpy as np
import pytest
import SimpleITK
from PIL import Image
from pydicom import Dataset, uid

from chestlab.datamodules import Preprocessing, read_image
from chestlab.datamodules.readers import DecodedImage, decode_file
from chestlab.errors import ChestlabError
from tests.support.files import chest_volume, lung_window, picture, write_dicom, write_volume

PICTURE = picture()


def assert_same_picture(path, expected=PICTURE / 255, tolerance=0.004):
    pixels = read_image(path)
    assert pixels.dtype == np.float32
    np.testing.assert_allclose(pixels, expected, atol=tolerance)


def scaled(bits):
    return np.rint(PICTURE / 255 * (2**bits - 1)).astype(np.uint16)


@pytest.mark.parametrize(
    ("file_format", "mode"),
    [("PNG", m) for m in ("L", "LA", "P", "RGB", "RGBA")] + [("TIFF", "CMYK"), ("TIFF", "F"), ("BMP", "RGB")],
)
def test_colour_mode_and_a_wrong_extension_do_not_change_the_picture(tmp_path, file_format, mode):
    Image.fromarray(PICTURE).convert(mode).save(tmp_path / "a.jpg", file_format)
    assert_same_picture(tmp_path / "a.jpg")


@pytest.mark.parametrize("bits", [10, 12, 14, 16])
@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_bit_depth_does_not_change_the_picture(tmp_path, name, bits):
    Image.fromarray(scaled(bits)).save(tmp_path / name)
    assert_same_picture(tmp_path / name)
    colour = SimpleITK.GetImageFromArray(np.dstack([scaled(bits)] * 3), isVector=True)
    SimpleITK.WriteImage(colour, str(tmp_path / name))
    assert_same_picture(tmp_path / name)


@pytest.mark.parametrize("name", ["a.png", "a.tif", "a.jpg"])
def test_exif_rotation_is_applied(tmp_path, name):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PICTURE)).save(tmp_path / name, exif=exif, **{"quality": 100} if "jpg" in name else {})
    assert_same_picture(tmp_path / name, tolerance=0.02)


def test_dicom_variants_read_as_the_same_picture(tmp_path):
    table = Dataset()
    table.add_new("LUTDescriptor", "US", [256, 0, 16])
    table.add_new("LUTData", "US", [257 * (255 - i) for i in range(256)])
    variants = {
        "plain": (scaled(12), {"bits": 12}),
        "negative": (4095 - scaled(12), {"bits": 12, "PhotometricInterpretation": "MONOCHROME1"}),
        "rescaled": (2 * scaled(12) + 100, {"RescaleSlope": 0.5, "RescaleIntercept": -50}),
        "lut": (255 - PICTURE, {"ModalityLUTSequence": [table]}),
        "windowed": (scaled(8) + 1000, {"WindowCenter": [1128, 5], "WindowWidth": [256, 9]}),
        "old": (scaled(16), {"preamble": False}),
        "compressed": (scaled(16), {"compression": uid.RLELossless}),
        "colour": (np.dstack([PICTURE] * 3), {"PhotometricInterpretation": "RGB"}),
        "mirrored": (PICTURE[::-1, ::-1].copy(), {"ImageOrientationPatient": [-1, 0, 0, 0, -1, 0]}),
    }
    for name, (pixels, tags) in variants.items():
        assert_same_picture(write_dicom(tmp_path / name, pixels, **tags))


def test_ct_goes_through_the_lung_window_whatever_its_own_window_and_padding(tmp_path):
    hounsfield = chest_volume()[8]
    tags = {"Modality": "CT", "RescaleSlope": 1, "RescaleIntercept": -1024, "WindowCenter": 40, "WindowWidth": 400}
    path = write_dicom(tmp_path / "a.dcm", hounsfield + np.int16(1024), **tags)
    assert_same_picture(path, lung_window(hounsfield))
    assert read_image(path, Preprocessing(window_level=40, window_width=400))[7, 7] == pytest.approx(0.5)


@pytest.mark.parametrize("direction", [(1, 1, 1), (-1, -1, 1), (1, -1, -1)])
@pytest.mark.parametrize(
    ("name", "compress"), [("a.mhd", False), ("a.mhd", True), ("a.nii", False), ("a.nii.gz", True)]
)
def test_volumes_give_their_lung_slices_in_one_orientation(tmp_path, name, compress, direction):
    voxels = chest_volume()
    pictures = decode_file(write_volume(tmp_path / name, voxels, direction, compress), Preprocessing(slices_per_scan=5))
    assert [one.slice for one in pictures] == [6, 8, 10, 12, 14]
    for one in pictures:
        np.testing.assert_allclose(one.pixels, lung_window(voxels[one.slice]), atol=1e-6)


@pytest.mark.parametrize("order", ["RAS", "LAS", "PIR", "SRA"])
@pytest.mark.parametrize("slices", [slice(None), slice(8, 9)])
def test_storage_order_does_not_change_a_volume_or_a_lone_slice(tmp_path, order, slices):
    image = SimpleITK.GetImageFromArray(chest_volume()[slices])
    SimpleITK.WriteImage(image, str(tmp_path / "plain.nii"))
    SimpleITK.WriteImage(SimpleITK.DICOMOrient(image, order), str(tmp_path / "turned.nii.gz"))
    np.testing.assert_array_equal(read_image(tmp_path / "turned.nii.gz"), read_image(tmp_path / "plain.nii"))


def test_a_flat_nifti_file_and_a_coronal_slice_are_upright(tmp_path):
    flat = SimpleITK.GetImageFromArray(PICTURE[::-1, ::-1])
    flat.SetDirection([-1, 0, 0, -1])
    SimpleITK.WriteImage(flat, str(tmp_path / "flat.nii"))
    assert_same_picture(tmp_path / "flat.nii")
    assert_same_picture(write_volume(tmp_path / "coronal.nii", PICTURE[::-1, None, :]))


@pytest.mark.parametrize("name", ["a.nii", "a.mha"])
def test_a_fourth_axis_is_refused_only_if_it_has_a_length(tmp_path, name):
    image = SimpleITK.GetImageFromArray(chest_volume())
    SimpleITK.WriteImage(SimpleITK.JoinSeries([image]), str(tmp_path / name))
    assert_same_picture(tmp_path / name, lung_window(chest_volume()[10]))
    SimpleITK.WriteImage(SimpleITK.JoinSeries([image, image]), str(tmp_path / name))
    with pytest.raises(ChestlabError, match="time axis"):
        read_image(tmp_path / name)


@pytest.mark.parametrize("shear", [0.002, 0.4])
def test_a_volume_from_a_tilted_gantry_is_read_quietly(tmp_path, capfd, shear):
    path = write_volume(tmp_path / "a.nii", chest_volume(), direction=(-1, -1, 1))
    with path.open("r+b") as file:
        for place, content in [(252, struct.pack("<h", 0)), (304, struct.pack("<f", shear))]:  # qform_code, srow_y[2]
            file.seek(place)
            file.write(content)
    assert_same_picture(path, lung_window(chest_volume()[10]))
    assert not capfd.readouterr().err


def test_a_multi_frame_dicom_file_is_a_volume(tmp_path):
    path = write_dicom(tmp_path / "a.dcm", chest_volume(), Modality="CT")
    assert [one.slice for one in decode_file(path, Preprocessing(slices_per_scan=2))] == [7, 12]


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.dcm", "a.nii", "a.nii.gz", "a.raw", "a.zraw"])
def test_a_cut_off_file_is_refused_by_name(tmp_path, name):
    damaged = path = tmp_path / name
    if name.endswith("raw"):
        path = write_volume(tmp_path / "a.mhd", chest_volume(), compress=name == "a.zraw")
    elif "nii" in name:
        write_volume(path, chest_volume())
    elif name == "a.dcm":
        write_dicom(path, scaled(16))
    else:
        Image.fromarray(picture(shape=(200, 200))).save(path)
    damaged.write_bytes(damaged.read_bytes()[: damaged.stat().st_size * 2 // 3])
    with pytest.raises(ChestlabError, match=path.name):
        read_image(path)


def test_sizes_past_the_limits_are_refused_from_the_header(tmp_path):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    for side in (9_000, 60_000):
        header = chunk(b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0))
        (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT"))
        with pytest.raises(ChestlabError, match="limit"):
            read_image(tmp_path / "a.png")
    path = write_volume(tmp_path / "a.mhd", chest_volume())
    path.write_text(path.read_text().replace("64 64 20", "64 64 9000"))
    with pytest.raises(ChestlabError, match="9,000 slices; the limit is 5,000"):
        read_image(path)


def test_reading_images_and_using_heads_do_not_import_torch():
    code = "import sys, chestlab.heads; from chestlab.datamodules import read_image; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("shape", [(513, 40), (1000, 700), (600, 224)])
def test_a_large_image_is_resized_in_strips_to_exactly_what_pillow_gives(shape):
    pixels = np.random.default_rng(0).random(shape, np.float32)
    whole = np.asarray(Image.fromarray(pixels).resize((224, 224), Image.Resampling.BILINEAR))
    assert np.array_equal(DecodedImage(pixels, "PNG", "L").resized(224), np.rint(whole * 255))
