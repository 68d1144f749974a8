import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

from chestlab.datamodules import Preprocessing, trim_margins
from chestlab.datamodules.layouts import Selection
from chestlab.datamodules.masks.pairs import load_for_masks, read_pairs, with_masks
from chestlab.datamodules.readers import DecodedImage, decode_file
from chestlab.datamodules.readers.margins import WHOLE, content_box
from chestlab.datamodules.scans import with_all_slices
from chestlab.experiments.config.documents import shipped
from chestlab.experiments.config.recipes import load_config
from tests.support.chests import draw_xray, save

FILM, LUNGS, _ = draw_xray(0, shape=(144, 128))
widths = st.tuples(st.integers(0, 60), st.integers(0, 60))
margins = st.tuples(st.tuples(widths, widths), st.sampled_from([0, 3, 128, 250, 255]))


def trimmed(pixels):
    return np.rint(trim_margins(np.asarray(pixels, np.float32) / 255) * 255)


@given(st.lists(margins, max_size=3))
def test_margins_of_any_width_and_grey_come_off_however_they_nest(layers):
    pixels = FILM
    for pad, grey in layers:
        pixels = np.pad(pixels, pad, constant_values=grey)
    np.testing.assert_array_equal(trimmed(pixels), FILM)


def test_a_name_printed_in_the_margin_goes_with_it():
    image = Image.fromarray(np.pad(FILM, 50))
    ImageDraw.Draw(image).text((2, 2), "ID 17", 255)
    ImageDraw.Draw(image).text((190, 120), "R", 255)
    np.testing.assert_array_equal(trimmed(image), FILM)


def test_a_margin_with_noise_or_jpeg_ringing_comes_off():
    padded = np.pad(FILM, 43)
    noisy = np.where(padded == 0, np.random.default_rng(0).exponential(3, padded.shape).round(), padded)
    assert trimmed(noisy).shape == FILM.shape
    Image.fromarray(padded).save(file := io.BytesIO(), "JPEG", quality=60)
    assert trimmed(Image.open(file)).shape == pytest.approx(FILM.shape, abs=6)


def test_both_lungs_of_an_image_that_is_already_masked_stay():
    assert (trimmed(FILM * LUNGS) > 0).sum() == LUNGS.sum()


def test_blank_images_and_the_noisy_air_of_ct_are_left_whole():
    marker = np.zeros((100, 100))
    marker[5:12, 5:12] = 1
    ct = np.random.default_rng(0).normal(0.23, 0.005, (100, 100))
    ct[30:70, 20:80] = 0.9
    for pixels in (np.zeros((50, 50)), np.ones((50, 50)), np.full((1, 1), 0.5), marker, ct):
        assert content_box(pixels) == WHOLE


@pytest.mark.parametrize("recipe", shipped("recipe"))
def test_margins_change_no_pixel_that_a_model_is_given_unless_the_recipe_is_a_papers(recipe, tmp_path):
    preprocessing = load_config(recipe).preprocessing
    plain, wide = (
        decode_file(save(tmp_path / "film.png", np.pad(FILM, pad)), preprocessing)[0].for_model(preprocessing)[0]
        for pad in (0, ((0, 0), (64, 64)))
    )
    assert np.array_equal(plain, wide) != recipe.endswith("-paper")


def test_a_slice_of_a_whole_scan_is_trimmed_at_its_own_resolution():
    preprocessing = with_all_slices(Preprocessing(image_size=32))
    alone = DecodedImage(np.pad(FILM, 45).astype(np.float32) / 255, "NIfTI", "int16")
    pixels, box = alone.within_scan(preprocessing).for_model(preprocessing)
    np.testing.assert_array_equal(pixels, alone.for_model(preprocessing)[0])
    assert box.cut(alone.pixels).shape == FILM.shape


def test_a_mask_of_another_size_loses_the_margins_of_its_image(tmp_path):
    pad = ((0, 30), (90, 10))
    for name, film, lungs in [("plain", FILM, LUNGS), ("padded", np.pad(FILM, pad), np.pad(LUNGS, pad))]:
        save(tmp_path / f"images/{name}.png", film)
        save(tmp_path / f"masks/{name}.png", lungs.repeat(2, axis=0).repeat(2, axis=1))
    images = with_masks(load_for_masks(tmp_path, Selection(), Preprocessing(image_size=64), None), "xray", "")
    for padded, plain in read_pairs(images, 64):
        np.testing.assert_array_equal(padded, plain)
