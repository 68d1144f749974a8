"""`chestlab data`, through kagglehub and pooch, against a server of the test's own."""

import multiprocessing
import os
import pty
import shutil
import sys
import time
from pathlib import Path

import pandas as pd
import pytest
import requests

import chestlab as api
from chestlab.datamodules import ImageDataModule, LunaDataModule, Preprocessing
from chestlab.datamodules.downloads.known import known_set
from chestlab.datamodules.downloads.store import catalogue, downloaded_data, downloaded_folder, locate, locate_images
from chestlab.datamodules.layouts import Selection, find_samples
from chestlab.datamodules.masks.finding import find_masks
from chestlab.datamodules.masks.pairs import load_for_masks
from chestlab.datamodules.sets import find_sets, read_sets_file
from chestlab.datamodules.snapshot import Snapshot
from chestlab.errors import ChestlabError
from chestlab.experiments.config.recipes import load_config
from chestlab.experiments.run.lungs_choice import settle_lungs
from chestlab.ownership import locked
from tests.support.chests import write_xrays
from tests.support.publishers import LAYOUTS, confine, images, publish, serving, zipped
from tests.support.running import chestlab, smoke, succeed

BOTH_CLIENTS = pytest.mark.parametrize("name", ["sarscov2-ct", "montgomery"])
MONTGOMERY_ZIP = "NLM-MontgomeryCXRSet.zip"


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    (tmp_path / "desk").mkdir()
    monkeypatch.chdir(tmp_path / "desk")
    monkeypatch.setenv("CHESTLAB_DATA", str(tmp_path / "store"))
    with serving() as server:
        confine(monkeypatch, server, tmp_path / "home")
        yield server


def get(server, name, *options, files=None):
    publish(server, name, files)
    return succeed("data", name, "--yes", *options)


def with_files(name, extra):
    """A set's published files, with more in its archive."""
    if name == "montgomery":
        return {MONTGOMERY_ZIP: zipped(images(["MontgomerySet/CXR_png/MCUCXR_0001_0.png"]) | extra)}
    return LAYOUTS[name]() | extra


def visible(folder):
    return sorted(path.name for path in folder.glob("[!.]*"))


def files_in(folder, prefix=""):
    return {prefix + file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*.png")}


def test_a_test_reaches_only_its_own_server(server):
    assert all(known_set(name).download.origin.startswith(server.url) for name in ("covid-ct", "luna16", "shenzhen"))
    with serving() as other, pytest.raises(AssertionError, match="tried to reach"):
        requests.get(other.url, timeout=1)
    assert not other.requests


@pytest.mark.parametrize(
    ("name", "count", "labels", "splits", "masks"),
    [
        ("sarscov2-ct", 12, 2, 0, 0),
        ("covid-ct", 6, 2, 3, 0),
        ("luna16", 10, 0, 0, 0),
        ("radiography", 8, 4, 0, 8),
        ("covid-qu-ex", 9, 3, 3, 9),
        ("kermany", 8, 2, 3, 0),
        ("nih", 12, 2, 2, 0),
        ("montgomery", 12, 2, 0, 12),
        ("shenzhen", 12, 2, 0, 0),
    ],
)
def test_each_set_is_read_as_it_is_published(server, tmp_path, name, count, labels, splits, masks):
    get(server, name)
    table = find_samples(locate(name), labelled=bool(labels))
    assert len(table.samples) == count
    assert len(table.findings or {sample.label for sample in table.samples} - {""}) == labels
    assert len({sample.split for sample in table.samples} - {""}) == splits
    assert len(find_masks(table)) == masks
    assert name != "covid-ct" or all(sample.patient for sample in table.samples)
    assert [path.name for path in (tmp_path / "store").iterdir()] == [name]
    assert not list((tmp_path / "store").rglob("*.zip"))
    assert not (downloaded_data(name) / "chest_xray").exists()


def test_a_description_holds_nothing_that_a_name_would_not_apply():
    """A name stands for a path. Any `data` setting in known_sets.yaml would first need a way to take effect."""
    assert set(catalogue()) == set(LAYOUTS)
    assert all(known_set(name).selection == Selection() for name in catalogue())


def test_the_list_shows_what_is_here_and_downloads_nothing(server):
    def row(name):
        return next(line for line in succeed("data").splitlines() if line.startswith(name)).rstrip()

    assert row("kermany").split()[-6:] == ["2.5", "GB", "CC", "BY", "4.0", "no"]
    assert "Did you mean 'kermany'?" in chestlab("data", "Kermani").err
    assert "Name the set" in chestlab("data", "--out", "x").err
    assert not server.requests
    get(server, "kermany")
    assert row("kermany").endswith("yes")
    succeed("data", "kermany")
    assert len(server.requests) == 1


def test_a_large_download_needs_consent(server, monkeypatch):
    publish(server, "kermany")
    refused = chestlab("data", "kermany")
    assert "--yes" in refused.err
    assert all(fact in refused.out for fact in ("2.5 GB", "CC BY 4.0", "Kermany et al."))
    keyboard, terminal = pty.openpty()
    with os.fdopen(keyboard, "wb", buffering=0) as keys, os.fdopen(terminal) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        keys.write(b"\n")
        assert "Nothing was downloaded" in chestlab("data", "kermany").err
        assert not server.requests
        keys.write(b"y\n")
        succeed("data", "kermany")
    assert downloaded_folder("kermany")


@pytest.mark.parametrize(("name", "ranges"), [("sarscov2-ct", True), ("montgomery", True), ("montgomery", False)])
def test_a_broken_download_is_no_set_and_resumes(server, tmp_path, name, ranges):
    filler = bytes(range(256)) * 12_000
    (path,) = publish(server, name, with_files(name, {"filler.txt": filler}))
    server.cut[path], server.sends_ranges = 2_500_000, ranges
    assert "The same command resumes" in chestlab("data", name).err
    assert downloaded_folder(name) is None
    assert not visible(tmp_path / "store")
    assert "100%" in chestlab("data", name).err
    assert server.requests[-1][1] >= 2_000_000
    assert (downloaded_folder(name) / "filler.txt").read_bytes() == filler


@pytest.mark.slow
@BOTH_CLIENTS
def test_a_killed_download_is_no_set_and_resumes(server, tmp_path, name):
    def kill_once_bytes_are_on_disk():
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline and sum(file.stat().st_size for file in tmp_path.rglob("*")) < 2**20:
            time.sleep(0.02)
        process.kill()

    (path,) = publish(server, name, with_files(name, {"filler.txt": bytes(3_000_000)}))
    server.cut[path], server.at_cut = 2_500_000, kill_once_bytes_are_on_disk
    # A forked process is confined to the server as this one is.
    process = multiprocessing.get_context("fork").Process(target=api.download, args=[name])
    process.start()
    process.join()
    assert (process.exitcode, downloaded_folder(name), visible(tmp_path / "store")) == (-9, None, [])
    succeed("data", name)
    assert server.requests[-1][1] > 0
    assert (downloaded_folder(name) / "filler.txt").stat().st_size == 3_000_000


def test_finished_files_are_not_fetched_again(server):
    paths = publish(server, "luna16")
    missing = server.files.pop(paths[7])
    assert "404" in chestlab("data", "luna16", "--yes").err
    assert "No images" in chestlab("audit", os.environ["CHESTLAB_DATA"]).err
    server.files[paths[7]] = missing
    succeed("data", "luna16", "--yes")
    assert [path for path, _ in server.requests] == paths[:8] + paths[7:]


@pytest.mark.parametrize(("name", "cause"), [("sarscov2-ct", "MD5"), ("covid-ct", "MD5"), ("montgomery", "unpacked")])
def test_altered_bytes_are_refused_and_fetched_anew(server, name, cause):
    server.corrupt.add(publish(server, name)[0])
    assert cause in chestlab("data", name).err
    assert downloaded_folder(name) is None
    server.corrupt.clear()
    succeed("data", name)


@pytest.mark.parametrize(("name", "cause"), [("sarscov2-ct", "damaged"), ("montgomery", "the published file has")])
def test_a_web_page_in_place_of_the_archive_is_refused(server, name, cause):
    (path,) = publish(server, name)
    server.files[path] = b"<html>Please log in</html>"
    assert cause in chestlab("data", name).err
    get(server, name)


@pytest.mark.parametrize("files", [{"README.txt": "Moved."}, images(["chest_xray/chest_xray/a/1.png"])])
def test_a_download_in_another_layout_is_no_set(server, files):
    publish(server, "kermany", files)
    assert "may have changed" in chestlab("data", "kermany", "--yes").err
    assert downloaded_folder("kermany") is None


@BOTH_CLIENTS
def test_no_archive_writes_outside_its_folder(server, tmp_path, monkeypatch, name):
    monkeypatch.setenv("CHESTLAB_DATA", str(store := tmp_path.joinpath(*"abcdefgh")))
    names = [f"{'../' * depth}stray.txt" for depth in range(1, 9)] + [str(tmp_path / "stray.txt")]
    publish(server, name, with_files(name, dict.fromkeys(names, "x")))
    chestlab("data", name)
    assert server.requests
    assert all(file.is_relative_to(store / name) for file in tmp_path.rglob("stray.txt"))


@BOTH_CLIENTS
def test_out_keeps_the_users_files_and_is_remembered(server, name):
    Path("disk", name).mkdir(parents=True)
    (notes := Path("disk", name, "notes.txt")).write_text("mine")
    assert "did not make it" in chestlab("data", name, "--out", "disk").err
    assert "is a file" in chestlab("data", name, "--out", notes).err
    assert not server.requests
    notes = notes.rename("disk/notes.txt")
    get(server, name, "--out", "disk")
    assert notes.read_text() == "mine"
    assert downloaded_folder(name) == Path("disk", name).resolve()
    Path("disk", name).rename("moved")
    assert downloaded_folder(name) is None
    succeed("data", name, "--out", "moved")
    assert (downloaded_folder(name), len(server.requests)) == (Path("moved").resolve(), 1)


@pytest.mark.slow
def test_two_downloads_of_one_set_do_not_mix(server, tmp_path):
    with locked(tmp_path / "store/.montgomery.chestlab-download"):
        assert "Another chestlab process" in chestlab("data", "montgomery").err
    assert not server.requests


def test_clearing_the_cache_keeps_downloads_even_within_it(server, tmp_path):
    get(server, "sarscov2-ct")
    succeed("cache", "--clear", "--folder", tmp_path / "store")
    assert len(files_in(downloaded_folder("sarscov2-ct"))) == 12


def test_a_name_is_a_path_unless_a_real_one_has_it(server):
    publish(server, "nih")
    folder = api.download("nih", yes=True)
    manifest = folder / "Data_Entry_2017.csv"
    assert [locate("nih"), locate(folder), locate_images("nih")] == [manifest, manifest, folder]
    assert locate("nih/images_001") == folder / "images_001"
    data = load_config("tsrnet", {"data": dict.fromkeys(["path", "unlabeled", "pretrain", "masks"], "nih")}).data
    assert [data.path, data.unlabeled, data.pretrain, data.masks] == [manifest] * 4
    Path("sets.yaml").write_text("sets: {adults: {path: nih}}")
    assert read_sets_file(Path("sets.yaml"))["adults"].path == manifest
    Path("nih").mkdir()
    assert locate("nih") == read_sets_file(Path("sets.yaml"))["adults"].path == Path("nih")


def test_downloads_are_sites_by_their_names(server):
    get(server, "montgomery")
    get(server, "shenzhen")
    assert len(ImageDataModule("montgomery").table.samples) == len(LunaDataModule("shenzhen").table.samples) == 12
    assert {sample.source for sample in find_sets(["montgomery", "shenzhen"]).samples} == {"montgomery", "shenzhen"}


def test_a_set_that_is_not_here_is_answered_with_the_command(server, xray):
    Path("sets.yaml").write_text("sets: {children: kermany}")
    for words in (
        smoke("robust", "kermany", "run"),
        smoke("probe", "sets.yaml", "run"),
        smoke("probe", xray, "run", "--data", "kermany"),
        smoke("tsrnet", xray, "run", "--unlabeled", "kermany"),
        smoke("tsrnet", xray, "run", "--pretrain-data", "kermany"),
        smoke("robust", xray, "run", "--mask-data", "kermany"),
        ["audit", "kermany/chest_xray"],
        ["audit", xray, "kermany"],
        ["audit", xray, "--against", "kermany"],
    ):
        assert "`chestlab data kermany`" in chestlab(*words).err, words
    with pytest.raises(ChestlabError, match="`chestlab data kermany`"):
        ImageDataModule("kermany").prepare_data()
    assert not server.requests


def test_only_a_fixed_part_of_a_large_set_of_masks_is_read(server):
    def read():
        most = {"train": 2, "val": 1, "test": 5}
        return load_for_masks("covid-qu-ex", Selection(), Preprocessing(image_size=32), None, most=most)

    get(server, "covid-qu-ex")
    drawn = read()
    assert drawn.rows["split"].value_counts().to_dict() == {"train": 2, "val": 1, "test": 3}
    assert len(find_masks(drawn.table)) == 6
    assert drawn.rows["path"].equals(read().rows["path"])


def get_drawn(server, name, folder, **options):
    drawn = write_xrays(folder / name, **options)
    get(server, name, files=files_in(drawn, f"{known_set(name).path}/"))


def test_x_rays_without_masks_take_those_of_the_downloaded_set(server, tmp_path):
    def settled(ran_with=None, **settings):
        config = load_config("robust", {"profile": "smoke", "data": {"path": "kermany"}} | settings)
        config = settle_lungs(config, Snapshot(), ran_with)
        return config.lungs, config.data.masks

    get_drawn(server, "kermany", tmp_path, count=5, masks=False)
    assert settled() == ("off", None)
    get(server, "covid-qu-ex")
    masks = downloaded_data("covid-qu-ex")
    assert [settled(), settled(lungs="crop"), settled("off")] == [("mask", masks), ("crop", masks), ("off", None)]


@pytest.mark.slow
def test_names_work_in_each_command(server, tmp_path):
    get_drawn(server, "kermany", tmp_path, first_seed=100, masks=False)
    get_drawn(server, "covid-qu-ex", tmp_path)
    masks = downloaded_data("covid-qu-ex")
    printed = succeed(*smoke("robust", "kermany", "run"))
    assert "downloaded set covid-qu-ex" in printed.splitlines()[0]
    assert "downloaded set covid-qu-ex" in Path("run/report.html").read_text()
    succeed("predict", "run", "kermany", "--out", "p.csv")
    assert len(pd.read_csv("p.csv")) == 60
    assert "inside the data" in chestlab("predict", "run", "covid-qu-ex", "--out", masks / "p.csv").err
    succeed("evaluate", "run", "--data", "kermany", "--out", "scored")
    succeed("adapt", "run", "--data", "covid-qu-ex", "--ignore-labels", "--out", "adapted")
    succeed("audit", "kermany", "--against", "covid-qu-ex")

    asked = len(server.requests)
    shutil.rmtree(downloaded_folder("covid-qu-ex"))
    for words in (
        ["evaluate", "run", "--data", "covid-qu-ex", "--out", "other"],
        ["adapt", "run", "--data", "covid-qu-ex", "--out", "other"],
        ["predict", "run", "covid-qu-ex", "--out", "q.csv"],
    ):
        assert "`chestlab data covid-qu-ex`" in chestlab(*words).err, words
    assert len(server.requests) == asked
