import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image

from chestlab.datamodules import Preprocessing
from chestlab.datamodules.cache import decoding as cache
from chestlab.datamodules.cache import packs as cache_packs
from chestlab.datamodules.cache.decoding import cache_usage, clear_cache
from chestlab.datamodules.cache.set_cache import settings_key
from chestlab.datamodules.image_set import load_images
from chestlab.datamodules.layouts import find_samples
from chestlab.errors import ChestlabError
from tests.support.files import chest_volume, picture, up_to, write_pictures, write_values, write_volume


@pytest.fixture
def data(tmp_path):
    return write_pictures(tmp_path / "data", ["a/1.png", "a/2.png", "b/1.png"])


def load(data, **preprocessing):
    return load_images(find_samples(data), Preprocessing(**{"image_size": 32} | preprocessing), data.parent / "cache")


def contents(images):
    return images.rows["id"].tolist(), images.pixels(slice(None)).tobytes(), images.thumbnails.tobytes()


@pytest.fixture
def decoded(monkeypatch):
    """The names of the files that get decoded."""
    names, read = [], cache.decode_file
    monkeypatch.setattr(cache, "decode_file", lambda file, how: names.append(file.name) or read(file, how))
    return names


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


@pytest.mark.parametrize("name", ["pixels.u8", "thumbnails.u8", "index.json", "contents.json"])
@pytest.mark.parametrize("damage", [lambda b: b[:20], lambda b: b[:-9] + bytes([b[-9] ^ 1]) + b[-8:], lambda b: b"[]"])
def test_a_damaged_pack_is_replaced(data, name, damage):
    expected = contents(load(data))
    file = next((data.parent / "cache").rglob(name))
    file.write_bytes(damage(file.read_bytes()))
    assert contents(load(data)) == expected
    assert not file.exists()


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
        ChestlabError, match=r"(?s)empty.png is empty.*link.png.*page.jpg is not an image.*is missing its voxel file"
    ):
        load(data)


def test_a_cache_inside_the_data_is_refused(data):
    with pytest.raises(ChestlabError, match="inside the data"):
        load_images(find_samples(data), Preprocessing(), data / "cache")


def test_only_a_new_file_is_decoded_and_stored(data, decoded, tmp_path):
    load(data)
    before = cache_usage(tmp_path / "cache")
    decoded.clear()
    write_pictures(data, ["a/0.png"], first_seed=9)
    shutil.copy(data / "a/1.png", data / "b/copy.png")
    grown = load(data)
    assert decoded == ["0.png"]
    assert cache_usage(tmp_path / "cache") < 1.4 * before
    assert contents(grown) == contents(load_images(grown.table, grown.preprocessing, tmp_path / "fresh"))
    assert grown.pixels(0).shape == (32, 32)


def test_only_an_unreadable_file_is_tried_again(data, decoded):
    (data / "a/empty.png").touch()
    for _ in range(2):
        decoded.clear()
        with pytest.raises(ChestlabError, match="is empty"):
            load(data)
    assert decoded == ["empty.png"]


def test_a_new_grey_scale_decodes_only_the_files_that_depend_on_it(data, decoded):
    write_values(data / "a/dark.png", up_to(1000))
    load(data)
    write_values(data / "b/bright.png", up_to(4095))
    decoded.clear()
    inferred = load(data)
    assert sorted(decoded) == ["bright.png", "dark.png"]
    assert contents(load(data, white_levels=[4095])) == contents(load(data)) == contents(inferred)
    assert len(decoded) == 2


def test_a_setting_that_is_switched_off_is_not_in_the_key():
    class Later(Preprocessing):
        margin: float | None = None

    assert settings_key(Later()) == settings_key(Preprocessing()) != settings_key(Later(margin=0.1))


def test_a_set_that_grows_run_by_run_keeps_few_packs(data, decoded, tmp_path):
    for number in range(40):
        images = load(write_pictures(data, [f"a/new{number}.png"], first_seed=10 + number))
    assert len(decoded) == 43
    assert len(list((tmp_path / "cache").iterdir())) <= 18
    assert contents(images) == contents(load_images(images.table, images.preprocessing, tmp_path / "fresh"))


def test_a_large_set_is_stored_in_several_packs(data, tmp_path, monkeypatch):
    whole = load_images(find_samples(data), Preprocessing(image_size=32), tmp_path / "whole")
    monkeypatch.setattr(cache_packs, "_PACK_BYTES", 2000)
    monkeypatch.setenv("CHESTLAB_CACHE_GB", "0")
    assert contents(load(data)) == contents(whole)
    assert len(list((tmp_path / "cache").iterdir())) == 2


def test_the_least_recently_used_set_is_evicted(tmp_path, decoded, monkeypatch):
    first, second, third = (write_pictures(tmp_path / f"set{n}", [f"a/{n}.png", f"b/{n}.png"], 2 * n) for n in range(3))
    load(first)
    limit = 2.5 * cache_usage(tmp_path / "cache")
    monkeypatch.setenv("CHESTLAB_CACHE_GB", str(limit / 1e9))
    load(second)
    for pack in (tmp_path / "cache").iterdir():  # a file system's clock is too coarse for this test
        os.utime(pack, (pack.stat().st_mtime - 10,) * 2)
    load(first)
    load(third)
    assert cache_usage(tmp_path / "cache") <= limit
    decoded.clear()
    for one in (first, third, second):
        load(one)
    assert decoded == ["1.png", "1.png"]


def test_what_a_run_uses_is_neither_evicted_nor_cleared(data, tmp_path, decoded, monkeypatch):
    monkeypatch.setenv("CHESTLAB_CACHE_GB", "0")
    running = load(data)
    load(data, image_size=48)
    assert clear_cache(tmp_path / "cache") > 0
    assert contents(load(data)) == contents(running)
    assert len(decoded) == 6
    del running
    clear_cache(tmp_path / "cache")
    assert list((tmp_path / "cache").iterdir()) == []


@pytest.mark.parametrize("by_eviction", [False, True])
def test_only_what_chestlab_wrote_is_deleted(data, tmp_path, monkeypatch, by_eviction):
    folder = tmp_path / "cache"
    theirs = ["notes.txt", "mine/pixels.u8", f"{'a' * 16}/index.json", f"{'b' * 16}/notes.txt", f"hashes/{'c' * 16}"]
    version_0_1 = [f"{'b' * 16}/{name}" for name in ("lock", "index.json", "pixels.u8", "thumbnails.u8")]
    for name in [*theirs, *version_0_1]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text("content")
    (folder / ("d" * 16)).symlink_to(folder / "mine")
    (memo := folder / "hashes" / ("e" * 16)).write_text("f" * 64)
    assert cache_usage(folder) == 3 * len("content") + 64
    if by_eviction:
        monkeypatch.setenv("CHESTLAB_CACHE_GB", "0")
        load(data)
    else:
        assert clear_cache(folder) == 3 * len("content") + 64
    assert [name for name in theirs + version_0_1 if (folder / name).exists()] == theirs
    assert memo.exists() == by_eviction


def test_a_process_killed_while_writing_leaves_nothing_in_the_way(data, tmp_path):
    code = """
import os, pathlib, sys
from chestlab.datamodules import Preprocessing
from chestlab.datamodules.cache import decoding as cache
from chestlab.datamodules.cache import packs as cache_packs
cache_packs.write_file = lambda *arguments: os._exit(9)
data = pathlib.Path(sys.argv[1])
cache.decode_once(sorted(data.rglob("*.png")), Preprocessing(image_size=32), data.parent / "cache")
"""
    assert subprocess.run([sys.executable, "-c", code, data]).returncode == 9
    assert len(load(data)) == 3
    assert len(list((tmp_path / "cache").iterdir())) == 1


def test_loaders_that_share_a_cache_decode_once_between_them(data, decoded):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: contents(load(data)), range(4)))
    assert len(decoded) == 3
    assert all(result == results[0] for result in results)


def test_a_cache_that_cannot_be_used_names_its_variable(data, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    with pytest.raises(ChestlabError, match=r"cannot be written.*CHESTLAB_CACHE"):
        load_images(find_samples(data), Preprocessing(), tmp_path / "file/cache")
    monkeypatch.setenv("CHESTLAB_CACHE_GB", "plenty")
    with pytest.raises(ChestlabError, match="CHESTLAB_CACHE_GB is 'plenty'"):
        load(data)
