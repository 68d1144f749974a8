"""Hashes and duplicates are found once for each cache, and what is kept is never out of date."""

import os
import shutil

import numpy as np
import pytest
from PIL import Image

from chestlab.datamodules.cache import decoding, digests, memos
from chestlab.datamodules.cache.decoding import cache_usage, clear_cache, hash_files
from chestlab.datamodules.duplicates import kept
from chestlab.datamodules.duplicates.alignment import Aligner
from chestlab.datamodules.image_set import load_images
from chestlab.datamodules.layouts import find_samples
from chestlab.datamodules.readers import Preprocessing
from chestlab.datamodules.splits.groups import find_groups


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_SETTLED_SECONDS", -60)
    (tmp_path / "data").mkdir()
    for number in range(3):
        (tmp_path / f"data/Planted-Name-{number}.png").write_text(str(number))
    return sorted((tmp_path / "data").iterdir())


def calls_of(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *given: calls.append(given) or function(*given))
    return calls


def test_only_new_and_changed_files_are_read_again(files, tmp_path, monkeypatch):
    first, read = hash_files(files[:2], tmp_path / "cache"), calls_of(monkeypatch, decoding, "file_digest")
    assert (hash_files(files[:2], tmp_path / "cache"), read) == (first, [])

    before = files[0].stat()
    while files[0].stat().st_ctime_ns == before.st_ctime_ns:  # the same size, inode and time of modification
        files[0].write_text("x")
        os.utime(files[0], ns=(before.st_atime_ns, before.st_mtime_ns))
    now = hash_files(files, tmp_path / "cache")
    assert {file for file, _ in read} == {files[0], files[2]}
    assert now == hash_files(files, tmp_path / "empty")
    assert now[0] != first[0]
    assert sorted((tmp_path / "data").iterdir()) == files
    assert not any(b"Planted" in memo.read_bytes() for memo in (tmp_path / "cache").iterdir())


def test_a_file_so_new_that_it_could_change_unnoticed_is_always_read(files, tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_SETTLED_SECONDS", 3600)
    read = calls_of(monkeypatch, decoding, "file_digest")
    assert hash_files(files, tmp_path / "cache") == hash_files(files, tmp_path / "cache")
    assert len(read) == 6


def test_a_memo_that_is_damaged_anywhere_is_never_believed(tmp_path):
    memos.write_memo(tmp_path, "name", values := np.arange(5))
    (file,) = tmp_path.iterdir()
    content = file.read_bytes()
    for place in range(len(content)):
        for damaged in (content[:place], content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]):
            file.write_bytes(damaged)
            assert (found := memos.read_memo(tmp_path, "name")) is None or np.array_equal(found, values)


def test_memos_are_limited_counted_and_cleared(tmp_path, monkeypatch):
    monkeypatch.setattr(memos, "_MOST_MEMOS", 2)
    for name in range(4):
        memos.write_memo(tmp_path, name, np.arange(5))
    assert len(list(tmp_path.iterdir())) == 2
    assert cache_usage(tmp_path) == clear_cache(tmp_path) > 0
    assert not list(tmp_path.iterdir())


def test_a_set_is_searched_once_and_a_grown_one_gets_the_groups_of_a_first_search(ct, tmp_path, monkeypatch):
    def groups(cache):
        return find_groups(load_images(find_samples(data), Preprocessing(image_size=32), tmp_path / cache)).names

    data = shutil.copytree(ct, tmp_path / "data")
    searches, aligned = calls_of(monkeypatch, kept, "duplicate_sets"), calls_of(monkeypatch, Aligner, "agreement")
    first = groups("cache")
    pairs = sum(len(call[1]) for call in aligned)
    assert (groups("cache") == first).all()
    assert len(searches) == 1

    aligned.clear()
    original = sorted(data.rglob("*.png"))[0]
    (data / "covid/stranger").mkdir()
    Image.open(original).rotate(4).save(data / "covid/stranger/0.png")
    grown = groups("cache")
    assert 0 < sum(len(call[1]) for call in aligned) < pairs / 4
    assert (len(grown), len(set(grown))) == (len(first) + 1, len(set(first)))
    assert (grown == groups("empty")).all()
