import subprocess
import sys

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageOps
from scipy.ndimage import gaussian_filter
from threadpoolctl import threadpool_limits

from benchmarks.copies import CHANGES, KINDS, altered_pair, plant_copies, read_set, thumbnail
from chestlab.datamodules.duplicates import neighbours
from chestlab.datamodules.duplicates.search import duplicate_sets, duplicates_within, find_matches, is_blank, signatures
from chestlab.datamodules.phantoms import write_ct_phantoms, write_xray_phantoms
from chestlab.datamodules.readers.margins import WHOLE, Box
from tests.support.files import picture

NONE = np.empty((0, 32, 32), np.uint8)


def opened(folder):
    return [Image.open(file).convert("L") for file in sorted(folder.glob("*/*/0.png"))]


def thumbnails(images):
    return np.stack([thumbnail(image) for image in images])


def textures(count):
    return thumbnails(Image.fromarray(picture(seed)) for seed in range(count))


def noisy(pictures, sigma, seed=0):
    return np.rint(np.random.default_rng(seed).normal(pictures, sigma)).clip(0, 255).astype(np.uint8)


@pytest.fixture(scope="module")
def chests(ct, xray):
    return opened(ct)[::3] + opened(xray)[::6]


@pytest.fixture(scope="module")
def pairs(chests):
    """Thumbnails (20, 2, 32, 32) of each chest and a copy of it."""
    random, kinds = np.random.default_rng(0), ["trimmed all round", "mirrored", "padded white", "turned to 10°"] * 5
    return np.stack([altered_pair(chest, kind, random) for chest, kind in zip(chests, kinds, strict=True)])


@pytest.fixture(scope="module")
def blanks():
    flat = [Image.new("L", (128, 128), grey) for grey in (0, 128, 255)]
    marked, round_view = [image.copy() for image in flat], flat[0].copy()
    for image, corner in zip(marked, (4, 50, 90), strict=True):
        ImageDraw.Draw(image).text((corner, corner), "R", 200, font_size=24)
    ImageDraw.Draw(round_view).ellipse((0, 0, 127, 127), 60)
    clean = thumbnails([*flat, *marked, round_view, ImageOps.expand(flat[1], (0, 25))])
    return np.concatenate([clean, noisy(clean[:6], 3)])


@pytest.mark.parametrize("kind", KINDS)
def test_copies_are_found_and_nothing_else_is_joined(chests, kind):
    planted, sets = plant_copies(chests, [kind])
    assert planted["found"].mean() >= (0.9 if kind in CHANGES else 0.8)
    assert len(np.unique(sets)) == 2 * len(chests) - planted["found"].sum()


def test_phantom_patients_and_textures_stay_apart(tmp_path):
    pictures = [textures(200)]
    for seed, size in enumerate([64, 96]):
        ct = write_ct_phantoms(tmp_path / f"ct{seed}", patients=40, slices=1, size=size, seed=seed)
        xray = write_xray_phantoms(tmp_path / f"xray{seed}", patients=30, size=size, seed=seed)
        pictures.append(thumbnails(opened(ct) + opened(xray)))
    assert duplicate_sets(np.concatenate(pictures)).tolist() == list(range(540))


@pytest.mark.parametrize("change", [lambda image: ImageOps.expand(image, 12, 255), lambda image: image.rotate(12)])
def test_the_same_bars_or_corners_do_not_make_pictures_copies(chests, change):
    faint = [change(chest.point(lambda grey: 100 + grey // 4)) for chest in chests]
    assert len(set(duplicate_sets(thumbnails(faint)))) == len(chests)


def test_a_second_film_of_one_chest_is_kept_with_the_first_but_is_no_copy():
    random = np.random.default_rng(0)
    chest = gaussian_filter(random.normal(size=(128, 128)), 3)
    films = [chest / chest.std() + 1.6 * gaussian_filter(random.normal(size=chest.shape), 1.2) for _ in range(2)]
    first, second = (Image.fromarray((128 + 30 * film).clip(0, 255).astype(np.uint8)) for film in films)
    images = [first, second, first.rotate(12, Image.Resampling.BILINEAR), first]
    sets = duplicate_sets(thumbnails(images))
    boxes = [WHOLE, WHOLE, Box(0.25, 0.125, 1, 0.875), WHOLE]
    copies = duplicates_within(sets, thumbnails(images), lambda row: boxes[row].cut(np.asarray(images[row])), boxes)
    assert (sets.tolist(), copies.tolist()) == ([0, 0, 0, 0], [0, 1, 0, 0])


def test_matches_are_found_whichever_side_holds_the_copy(pairs):
    for asked, others in [(pairs[:, 0], pairs[:, 1]), (pairs[:, 1], pairs[:, 0])]:
        assert find_matches(asked, others[5:]).tolist() == [-1] * 5 + list(range(15))


def test_many_copies_match_one_original(pairs):
    copies = np.concatenate([noisy(pairs[[0] * 12, 1], 0.5), pairs[[3, 3], 0]])
    assert find_matches(copies, pairs[::-1, 0]).tolist() == [19] * 12 + [16, 16]


def test_blank_pictures_join_nobody(blanks, pairs):
    pictures = np.concatenate([blanks, blanks, pairs[:, 0]])
    assert is_blank(pictures).tolist() == [True] * 2 * len(blanks) + [False] * len(pairs)
    assert duplicate_sets(pictures).tolist() == list(range(len(pictures)))
    assert find_matches(pictures, pictures).tolist() == [-1] * 2 * len(blanks) + list(range(len(pictures)))[-20:]
    assert not signatures(blanks).any()


def test_a_dark_picture_is_not_blank(pairs):
    dark = pairs[:, 0] // 10
    assert find_matches(dark, pairs[:, 0]).tolist() == list(range(len(pairs)))


def test_sets_may_be_empty_or_all_blank(blanks):
    assert duplicate_sets(NONE).tolist() == find_matches(NONE, textures(2)).tolist() == []
    assert duplicate_sets(textures(1)).tolist() == [0]
    assert duplicate_sets(blanks[:2]).tolist() == [0, 1]
    assert find_matches(textures(2), NONE).tolist() == find_matches(textures(2), blanks).tolist() == [-1, -1]
    assert find_matches(textures(3)[:1], textures(3)[1:]).tolist() == [-1]


def test_crowds_of_close_copies_do_not_hide_each_other(pairs):
    identical, close = pairs[[0] * 5000, 0], noisy(pairs[0].repeat(60, axis=0), 0.5)
    assert duplicate_sets(np.concatenate([identical, close, pairs[1:3, 0]])).tolist() == [0] * 5120 + [1, 2]


def test_order_threads_and_company_do_not_matter(pairs):
    pictures = np.concatenate([pairs[:, 0], pairs[:, 1]])
    expected = list(range(20)) * 2
    for threads in (1, 2):
        with threadpool_limits(threads):
            assert duplicate_sets(pictures).tolist() == expected
    assert duplicate_sets(pictures[::-1]).tolist() == expected
    assert duplicate_sets(np.concatenate([pictures, textures(50)]))[:40].tolist() == expected
    assert all(duplicate_sets(pair).tolist() == [0, 0] for pair in pairs)


def test_a_large_set_is_searched_by_cells(monkeypatch, pairs):
    monkeypatch.setattr(neighbours, "_EXACT_UP_TO", 50)
    sets = duplicate_sets(np.concatenate([pairs[:, 0], pairs[:, 1], textures(200)]))
    assert sets.tolist() == list(range(20)) * 2 + list(range(20, 220))


def test_signatures_correlate_fine_detail():
    pictures = textures(4).astype(float)
    detail = (pictures - gaussian_filter(pictures, (0, 1.5, 1.5))).reshape(4, -1)
    vectors = signatures(textures(4))
    np.testing.assert_allclose(vectors @ vectors.T, np.corrcoef(detail), atol=1e-4)


def test_the_search_does_not_import_torch():
    code = "import sys, chestlab.datamodules.duplicates.search; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.slow
@pytest.mark.parametrize("names", [("nih",), ("luna-slices", "covid-ct")], ids=["X-ray", "CT"])
def test_nine_in_ten_real_copies_of_each_kind_are_found(real_data, names):
    images = [image for name in names for image in read_set(real_data, name)[1]]
    planted, sets = plant_copies(images, list(CHANGES))
    recall = planted.groupby("kind")["found"].mean()
    assert recall.min() >= 0.9, recall
    assert np.bincount(sets.ravel()).max() <= 24  # pictures of one patient may join, but no chain forms
