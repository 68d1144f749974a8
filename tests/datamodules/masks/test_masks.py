from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from chestlab.datamodules.cache.derived import derive_once
from chestlab.datamodules.image_set import load_images
from chestlab.datamodules.layouts import Selection, find_samples
from chestlab.datamodules.masks.augment import vary
from chestlab.datamodules.masks.finding import LESIONS, LUNGS, Mask, find_masks
from chestlab.datamodules.masks.pairs import is_ct, labelled_by_masks, load_for_masks, masks_of, read_pairs, with_masks
from chestlab.datamodules.masks.reading import read_masks, resized
from chestlab.datamodules.masks.rule import rule_mask
from chestlab.datamodules.readers import Preprocessing
from chestlab.errors import ChestlabError
from tests.support.chests import draw_xray, save
from tests.support.files import chest_volume, write_pictures, write_volume

_, MASK, _ = draw_xray(0)


def found(root, kind=LUNGS, base=None):
    masks = find_masks(find_samples(root, labelled=False), kind)
    return {
        path: " + ".join(file.relative_to(base or root).as_posix() for file in mask.files)
        for path, mask in masks.items()
    }


def read(file, image=Path("a.png"), number=-1):
    return next(read_masks([Mask(image, (file,))], [number]))


def loaded(root, size=128):
    return load_for_masks(root, Selection(), Preprocessing(image_size=size), None)


@pytest.mark.parametrize(
    "pairs",
    [
        {"images/a.jpg": "masks/a.png", "images/b.jpg": "masks/B_mask.PNG"},
        {"images/s1/1.png": "masks/s1/1.png", "images/s2/1.png": "masks/s2/1.png"},
        {"Ill/images/1.png": "Ill/lung masks/1.png", "Well/images/1.png": "Well/lung masks/1.png"},
        {"ill/1.png": "Masks/ill/1.png", "well/1.png": "Masks/well/1.png"},
        {"x/1.png": "x/1_mask.png", "x/2.png": "x/2-mask.png"},
        {"CXR_png/1.2.3.png": "masks/1.2.3.png", "CXR_png/1.2.4.png": "masks/1.2.4.png"},
    ],
)
def test_masks_are_found_by_name(tmp_path, pairs):
    assert found(write_pictures(tmp_path, [*pairs, *pairs.values()])) == pairs


def test_masks_are_found_beside_a_folder_of_images_that_is_given_itself(tmp_path):
    write_pictures(tmp_path, ["images/a.png", "images/b.png", "masks/a.png"])
    assert found(tmp_path / "images", base=tmp_path) == {"a.png": "masks/a.png"}


def test_infection_masks_are_no_lung_masks(tmp_path):
    write_pictures(tmp_path, ["images/a.png", "images/b.png", "infection masks/a.png", "images/b_infection_mask.png"])
    assert found(tmp_path) == {}
    assert list(found(tmp_path, LESIONS).values()) == ["infection masks/a.png", "images/b_infection_mask.png"]


def test_a_mask_that_fits_two_pictures_is_refused(tmp_path):
    with pytest.raises(ChestlabError, match=r"fits several images by its name: ill/1\.png, well/1\.png"):
        found(write_pictures(tmp_path, ["ill/1.png", "well/1.png", "masks/1.png"]))


@pytest.mark.parametrize("written", ["seg\\one.png", "./seg/one.png", "SEG/one", "C:/old/place/seg/one.png"])
def test_a_manifest_names_masks_as_it_names_pictures(tmp_path, written):
    write_pictures(tmp_path, ["a.png", "b.png", "seg/one.png"])
    (tmp_path / "list.csv").write_text(f"file;Lung Mask\na.png;{written}\nb.png;\n")
    assert found(tmp_path / "list.csv", base=tmp_path) == {"a.png": "seg/one.png"}


def test_a_manifest_names_masks_in_a_folder_of_masks_by_their_names_alone(tmp_path):
    write_pictures(tmp_path, ["images/a.png", "images/b.png", "masks/a.png", "masks/second.png"])
    (tmp_path / "list.csv").write_text("file,mask\na.png,a.png\nb.png,second.png\n")
    assert list(found(tmp_path / "list.csv", base=tmp_path).values()) == ["masks/a.png", "masks/second.png"]


def test_a_missing_mask_is_named_and_a_column_of_yes_and_no_names_none(tmp_path):
    write_pictures(tmp_path, ["a.png"])
    (tmp_path / "list.csv").write_text("file,mask\na.png,gone.png\n")
    with pytest.raises(ChestlabError, match=r"column 'mask' names masks that are not beneath .*: gone\.png"):
        found(tmp_path / "list.csv")
    (tmp_path / "list.csv").write_text("file,mask\na.png,yes\n")
    assert found(tmp_path / "list.csv") == {}


LEFT = np.arange(MASK.shape[1]) < 32


@pytest.mark.parametrize(
    ("left", "right", "manifest"),
    [
        ("x/l.png", "x/r.png", "file,mask\na.png,x/l.png\na.png,\na.png,x/r.png\n"),
        ("x/l.png", "x/r.png", "file,Left Lung Mask,mask_right\na.png,x/l.png,x/r.png\n"),
        ("ManualMask/leftMask/a.png", "ManualMask/rightMask/a.png", ""),
        ("left masks/a.png", "right masks/a.png", ""),
        ("a_left_mask.png", "a_right_mask.png", ""),
    ],
)
def test_a_mask_for_each_lung_makes_one_mask(tmp_path, left, right, manifest):
    save(tmp_path / "a.png", draw_xray(0)[0])
    save(tmp_path / left, MASK & LEFT)
    save(tmp_path / right, MASK & ~LEFT)
    (tmp_path / "list.csv").write_text(manifest)
    images = with_masks(loaded(tmp_path / "list.csv" if manifest else tmp_path), "xray", "")
    assert np.array_equal(read_pairs(images, 32)[1], [resized(MASK, 32)])
    before = labelled_by_masks(images, 1).rows["label"][0]
    save(tmp_path / left, MASK)
    images = with_masks(loaded(tmp_path / "list.csv" if manifest else tmp_path), "xray", "")
    assert labelled_by_masks(images, 1).rows["label"][0] != before


def test_an_image_with_a_mask_for_only_one_lung_is_named(tmp_path):
    write_pictures(tmp_path, ["a.png", "b.png", "leftMask/a.png", "leftMask/b.png", "rightMask/a.png"])
    with pytest.raises(ChestlabError, match=r"only one lung: b\.png"):
        found(tmp_path)


def in_palette(mask, colours=(0, 0, 0, 128, 0, 0)):
    image = Image.fromarray(mask.astype(np.uint8))
    image.putpalette(colours)
    return image


PURPLE_AND_YELLOW = (68, 1, 84, 253, 231, 37)
SIDES = 1 + (np.arange(MASK.shape[1]) > 32)
SAVED_AS = {
    "bits.png": Image.fromarray(MASK),
    "ones.png": Image.fromarray(MASK.astype(np.uint8)),
    "sides.png": Image.fromarray((MASK * SIDES).astype(np.uint8)),
    "deep.png": Image.fromarray(MASK.astype(np.uint16)),
    "float.tif": Image.fromarray(MASK.astype(np.float32)),
    "colours.png": Image.fromarray(
        (np.dstack([MASK & (SIDES == 1), 0 * MASK, MASK & (SIDES == 2)]) * 255).astype("u1")
    ),
    "clear.png": Image.fromarray(np.dstack([np.full(MASK.shape, 255), MASK * 255]).astype(np.uint8)),
    "palette.png": in_palette(MASK),
    "inverted.png": Image.fromarray(~MASK),
    "inverted.jpg": Image.fromarray(~MASK).convert("L"),
    "one_and_two.png": Image.fromarray((MASK + 1).astype(np.uint8)),
    "purple.png": in_palette(MASK, PURPLE_AND_YELLOW),
    "red_on_white.png": in_palette(MASK, (255, 255, 255, 255, 0, 0)).convert("RGB"),
    "black_on_clear.png": Image.fromarray(np.dstack([0 * MASK, MASK * 255]).astype(np.uint8)),
    "lossy.jpg": Image.fromarray(MASK).convert("L"),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_a_mask_reads_the_same_however_it_was_saved(tmp_path, name):
    SAVED_AS[name].save(tmp_path / name)
    assert (read(tmp_path / name) == MASK).all()


def test_a_background_alone_is_an_empty_mask(tmp_path):
    in_palette(MASK & False, PURPLE_AND_YELLOW).save(tmp_path / "empty.png")
    assert not read(tmp_path / "empty.png").any()


def test_lunas_masks_follow_their_scans_slices_and_leave_out_the_trachea(tmp_path):
    voxels = chest_volume()
    body = voxels == 40
    voxels[body] += np.random.default_rng(0).integers(0, 60, body.sum())  # an evenly grey body would be a margin
    voxels[::2, :, :8], voxels[::3, 53:] = -3024, -3024  # so that the margins are uneven, and differ between slices
    regions = np.where((voxels < -500) & (voxels > -1000), 3, 0).astype(np.int16)
    regions[:, 25:28, 31:34] = 5
    write_volume(tmp_path / "subset0/1.2.3.mhd", voxels, direction=(-1, -1, 1))
    write_volume(tmp_path / "seg-lungs-LUNA16/1.2.3.mhd", regions, direction=(-1, -1, 1), compress=True)
    whole = load_for_masks(tmp_path, Selection(), Preprocessing(image_size=64, trim_margins=False), None)
    pictures, masks = read_pairs(with_masks(whole, "auto", ""), 64)
    assert len(pictures) == 8
    assert ((masks > 0) == ((pictures > 0) & (pictures < 200))).all()

    # Trimmed, each mask is cut to its own slice's body, and stretched as that slice is.
    trimmed = with_masks(loaded(tmp_path, 64), "auto", "")
    assert len(set(trimmed.boxes)) > 2
    for picture, mask, cut in zip(pictures, masks, masks_of(trimmed), strict=True):
        assert np.array_equal(cut, mask[np.ix_(picture.any(axis=1), picture.any(axis=0))] > 0)
    pictures, masks = read_pairs(trimmed, 64)
    assert (pictures[masks == 255] < 200).all()
    assert (pictures[masks == 0] >= 200).all()


def test_masks_that_cannot_be_right_are_named(tmp_path):
    save(tmp_path / "images/a.png", draw_xray(0)[0])
    plot = np.pad(np.where(MASK, 200, 50).astype(np.uint8), 6, constant_values=255)
    for values, fault in [(plot, "has no plain"), (draw_xray(0)[0], "has no plain"), (MASK | True, "is white")]:
        save(tmp_path / "masks/a.png", values)
        with pytest.raises(ChestlabError, match=rf"masks/a\.png {fault}"):
            read_pairs(with_masks(loaded(tmp_path), "auto", ""), 32)
    (tmp_path / "masks/a.png").write_text("not a picture")
    with pytest.raises(ChestlabError, match=r"masks/a\.png is not an image"):
        read_pairs(with_masks(loaded(tmp_path), "auto", ""), 32)


def ct_slice(lungs=True):
    y, x = np.mgrid[-1:1:128j, -1:1:128j]
    inside = lungs & (np.hypot((np.abs(x) - 0.4) / 0.27, y / 0.45) < 1)
    trachea, bowel = np.hypot(x, y + 0.1) < 0.07, (not lungs) & (np.hypot(x - 0.3, y + 0.4) < 0.12)
    return np.where((np.hypot(x / 0.9, y / 0.7) < 1) & ~(inside | trachea | bowel), 220, 60).astype(np.uint8), inside


@pytest.mark.parametrize("cut", [slice(None), slice(22, -22)])
def test_the_rule_finds_the_lungs_alone_even_where_they_touch_the_edge(cut):
    pixels, lungs = (one[cut, cut] for one in ct_slice())
    assert np.mean(rule_mask(pixels) == (resized(lungs, 128) > 127)) > 0.99


def test_the_rule_takes_no_gas_for_lung_and_distrusts_a_slice_with_a_dense_lesion():
    assert not rule_mask(ct_slice(lungs=False)[0]).any()
    pixels, _ = ct_slice()
    pixels[56:72, 20:46] = pixels[56:72, 82:108] = 220
    assert rule_mask(pixels) is None


def test_ct_is_told_from_x_rays(ct, xray):
    assert is_ct(loaded(ct))
    assert not is_ct(loaded(xray))
    with pytest.raises(ChestlabError, match="do not look like CT"):
        with_masks(loaded(xray), "auto", "")


@pytest.mark.slow
def test_real_ct_is_told_from_real_x_rays(real_data):
    sets = {"ct-lungs": True, "luna-slices": True, "covid-ct": True, "tuberculosis": False, "figure1": False}
    assert {name: is_ct(loaded(real_data / name)) for name in sets} == sets
    radiography = loaded(real_data / "layouts/radiography-v5")
    masks = [file for mask in find_masks(with_masks(radiography, "auto", "").table).values() for file in mask.files]
    assert sorted(masks) == sorted(radiography.table.root.rglob("masks/*.png"))


@given(st.integers(0, 1000))
def test_augmentation_moves_a_mask_with_its_picture(seed):
    torch.manual_seed(seed)
    masks = torch.tensor(resized(MASK, 64) / 255).float().expand(4, 1, -1, -1)
    images, moved = vary(masks * 0.6 + 0.2, masks, is_ct=False)  # bright lungs, which no lesion darkens
    for image, mask in zip(images, moved, strict=True):
        rim = (torch.nn.functional.max_pool2d(mask, 9, 1, 4) > 0.5) & (mask < 0.01)
        assert image[mask > 0.99].median() > image[rim].median() + 0.15


def test_derived_pictures_are_made_once_and_found_by_any_subset(ct, tmp_path):
    images, counts = load_images(find_samples(ct), Preprocessing(image_size=32), tmp_path), []

    def invert(pixels):
        counts.append(len(pixels))
        return 255 - pixels, pixels, pixels[:, 16, 16] > 170

    derive_once(images.where(np.arange(90) % 3 == 0), "inverted", 32, invert, "")
    derived, some = derive_once(images, "inverted", 32, invert, ""), np.arange(90) > 40
    assert sum(counts) == 90
    assert (derived.images.where(some).pixels(slice(None)) == 255 - images.pixels(some)).all()
    assert (derived.flags.of(images.where(some)) == (images.pixels(some)[:, 16, 16] > 170)).all()
