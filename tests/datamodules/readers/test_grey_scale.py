import numpy as np
import pytest

from chestlab.datamodules import Preprocessing, read_image
from chestlab.datamodules.image_set import load_images
from chestlab.datamodules.layouts import find_samples
from tests.support.files import chest_slice, lung_window, picture, up_to, write_dicom, write_values, write_volume

WRITERS = {
    "a.tif": write_values,
    "a.nii.gz": lambda path, values: write_volume(path, np.stack([values] * 3)),
    "a.mha": lambda path, values: write_volume(path, np.stack([values] * 3)),
    "no-rescale.dcm": lambda path, values: write_dicom(path, values, Modality="CT"),
    "zero.dcm": lambda path, values: write_dicom(path, values, Modality="CT", RescaleSlope=1, RescaleIntercept=0),
}


def load_set(folder, pictures, **settings):
    for number, values in enumerate(pictures):
        write_values(folder / f"{number}.tif", values)
    return load_images(find_samples(folder, labelled=False), Preprocessing(image_size=32, **settings))


def brightness(images):
    """Of each picture, as a share of the first's."""
    means = images.pixels(slice(None)).mean((1, 2))
    return pytest.approx((means / means[0]).tolist(), abs=0.02)


@pytest.mark.parametrize(
    ("values", "stray"),
    [
        (up_to(4095), 65535),
        (up_to(1023), 1500),
        (up_to(4095).astype(np.int16), -2000),
        (up_to(4095).astype(np.int16), -3),
        (up_to(400).astype(np.int16) - 200, 9000),
        (picture().astype(np.float32) / 255, 7),
        ((chest_slice() + 1024).astype(np.uint16), 5000),
    ],
)
@pytest.mark.parametrize("name", ["a.tif", "a.nii.gz"])
def test_a_few_stray_pixels_do_not_change_the_rest(tmp_path, name, values, stray):
    plain = read_image(WRITERS[name](tmp_path / name, values))
    values = values.copy()
    values[0, :4] = stray
    assert np.abs(read_image(WRITERS[name](tmp_path / name, values)) - plain)[1:].mean() < 0.03


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("padding", [0, -1024, -2000])
def test_ct_without_its_intercept_reads_as_hounsfield_units(tmp_path, name, padding):
    stored = chest_slice() + 1024
    stored[:5] = padding
    pixels = read_image(WRITERS[name](tmp_path / name, stored))
    np.testing.assert_allclose(pixels, lung_window(stored - 1024), atol=1e-6)


@pytest.mark.parametrize("offset", [1024, 32768])
def test_a_set_of_ct_slices_gets_one_offset_even_where_a_slice_shows_little(tmp_path, offset):
    hounsfield = [chest_slice(0), chest_slice(1), np.minimum(chest_slice(2), -600)]
    hounsfield[1][:8, :16] = 4000
    images = load_set(tmp_path, [(one.astype(int) + offset).astype(np.uint16) for one in hounsfield])
    assert (images.preprocessing.ct_offset, images.preprocessing.white_levels) == (offset, None)
    assert "data.ct_offset" in images.notices[0]
    np.testing.assert_array_equal(
        images.pixels([0, 1, 2]), load_set(tmp_path, hounsfield, ct_offset=0).pixels([0, 1, 2])
    )


def test_a_slice_without_air_follows_the_hounsfield_units_of_its_set(tmp_path):
    images = load_set(tmp_path, [chest_slice(), chest_slice().clip(-300)])
    assert images.preprocessing.ct_offset == 0
    assert images.pixels([1]).min() == round(255 * 0.7)


def test_a_dark_and_a_bright_picture_get_one_scale(tmp_path):
    images = load_set(tmp_path, [up_to(4000), up_to(1000), up_to(500), up_to(0)])
    assert brightness(images) == [1, 0.25, 0.125, 0]
    assert images.preprocessing.white_levels == [4095]
    assert ["4095" in notice and "data.white_levels" in notice for notice in images.notices] == [True]


def test_sites_of_other_depths_each_keep_theirs(tmp_path):
    images = load_set(tmp_path, [picture(), up_to(4095), up_to(1023), up_to(65535), up_to(16383)])
    assert brightness(images) == [1, 1, 0.25, 1, 0.25]
    assert images.preprocessing.white_levels == [4095, 65535]


def test_one_bright_file_does_not_darken_a_large_set(tmp_path):
    images = load_set(tmp_path, [*(up_to(4095, seed) for seed in range(60)), up_to(16383)])
    assert images.preprocessing.white_levels == [4095, 16383]


def test_ordinary_sets_need_no_scale(tmp_path):
    write_volume(tmp_path / "scan.nii", np.stack([chest_slice()] * 2))
    write_dicom(tmp_path / "film.dcm", up_to(3000), bits=12)
    images = load_set(tmp_path, [picture(), picture().astype(np.float32) / 255])
    assert (images.preprocessing, images.notices) == (Preprocessing(image_size=32), [])


@pytest.mark.parametrize(
    ("setting", "white"),
    [({"white_levels": [4095]}, 65535), ({"white_levels": [65535]}, 4095), ({"ct_offset": 1024}, 4095)],
)
def test_pictures_far_outside_a_given_scale_keep_their_own_with_one_notice(tmp_path, setting, white):
    images = load_set(tmp_path, [picture(), up_to(white), up_to(white - 1)], **setting)
    assert brightness(images) == [1, 1, 1]
    assert images.preprocessing == Preprocessing(image_size=32, **setting)
    assert ["2 files" in notice and f"data.{next(iter(setting))}" in notice for notice in images.notices] == [True]


def test_a_little_clipping_is_allowed_and_said(tmp_path):
    images = load_set(tmp_path, [up_to(3000), up_to(4000)], white_levels=[3000])
    assert images.pixels(1).mean() > 1.25 * images.pixels(0).mean()
    assert ["1.tif" in notice and "cut off" in notice for notice in images.notices] == [True]


def test_white_levels_overrule_the_look_of_ct(tmp_path):
    stored = (chest_slice() + 1024).astype(np.uint16)
    path = write_values(tmp_path / "a.png", stored)
    np.testing.assert_allclose(read_image(path, Preprocessing(white_levels=[2000])), stored / 2000, atol=1e-6)
