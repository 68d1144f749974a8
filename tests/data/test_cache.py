import os
import shutil

import numpy as np
import pytest
from PIL import Image

from chestlab.datamodules import Preprocessing
from chestlab.datamodules.image_set import load_images
from chestlab.datamodules.layouts import find_samples
from chestlab.errors import ChestlabError
from tests.files import chest_volume, picture, write_pictures, write_volume


@pytest.fixture
def data(tmp_path):
    return write_pictures(tmp_path / "data", ["a/1.png", "a/2.png", "b/1.png"])


def load(data, **preprocessing):
    return load_images(find_samples(data), Preprocessing(**{"image_size": 32} | preprocessing), data.parent / "cache")


def test_images_are_decoded_once_even_after_a_move_and_nothing_is_written_beside_them(data):
    before = sorted(data.rglob("*"))
    first = load(data)
    assert isinstance(first.cached_pixels, np.memmap)
    assert sorted(data.rglob("*")) == before
    written = {path: path.stat().st_mtime_ns for path in (data.parent / "cache").rglob("*.u8")}
    second = load(data.rename(data.with_name("moved")))
    assert {path: path.stat().st_mtime_ns for path in (data.parent / "cache").rglob("*.u8")} == written
    assert second.fingerprint() == first.fingerprint()


def test_new_content_is_seen_even_with_the_same_size_and_time(data):
    path = data / "a/1.png"
    Image.fromarray(picture(1)).save(path, "BMP")
    first, status = load(data).pixels([0]), path.stat()
    Image.fromarray(picture(2)).save(path, "BMP")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert not np.array_equal(load(data).pixels([0]), first)


def test_the_key_covers_preprocessing_and_a_headers_voxel_file(data):
    write_volume(data / "b/scan.mhd", chest_volume(0))
    first = load(data)
    assert load(data, image_size=48).pixels([0]).shape == (1, 48, 48)
    np.testing.assert_array_equal(load(data, image_size=48).thumbnails, first.thumbnails)
    assert not np.array_equal(load(data, window_level=40).pixels([-1]), first.pixels([-1]))
    (data / "b/scan.raw").write_bytes(chest_volume(1).tobytes())
    assert not np.array_equal(load(data).pixels([-1]), first.pixels([-1]))


def test_a_damaged_entry_is_built_again(data):
    expected = load(data).pixels([0, 1, 2])
    next((data.parent / "cache").rglob("pixels.u8")).write_bytes(b"short")
    np.testing.assert_array_equal(load(data).pixels([0, 1, 2]), expected)


def test_copies_get_ids_of_their_own(data):
    shutil.copy(data / "a/1.png", data / "b/copy.png")
    assert load(data).rows["id"].is_unique


def test_all_unreadable_files_are_listed_at_once(data):
    (data / "a/empty.png").touch()
    (data / "b/page.jpg").write_text("<html>")
    (data / "b/link.png").symlink_to("nowhere")
    write_volume(data / "b/scan.mhd", chest_volume())
    (data / "b/scan.raw").unlink()
    with pytest.raises(
        ChestlabError, match=r"(?s)empty.png is empty.*link.png.*page.jpg is not an image.*lacks its voxel file"
    ):
        load(data)


def test_a_cache_inside_the_data_is_refused(data):
    with pytest.raises(ChestlabError, match="inside the data"):
        load_images(find_samples(data), Preprocessing(), data / "cache")
