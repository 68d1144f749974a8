"""`--data.skip_bad` in each command, and the list that it writes."""

import shutil

import pytest

from chestlab.datamodules.skipped import Skipped
from chestlab.experiments.store.skipped_rows import write_skipped
from chestlab.experiments.store.tables import read_csv
from tests.support.named_files import save_csv
from tests.support.running import chestlab, smoke, succeed

SKIP = ("--data.skip_bad", "true")


def write_manifest(folder, bad_rows):
    rows = [[file.relative_to(folder), file.parts[-3], "F"] for file in sorted(folder.rglob("*.png"))]
    (folder / "broken.png").write_text("not an image")
    return save_csv(folder / "m.csv", [["path", "label", "sex"], *bad_rows, *rows])


@pytest.fixture
def untidy(second_ct, tmp_path):
    bad_rows = [["gone.png", "covid", "M"], ["broken.png", "covid", "M"]]
    return write_manifest(shutil.copytree(second_ct, tmp_path / "data"), bad_rows)


def skipped_in(folder):
    return read_csv(folder / "skipped.csv")[["line", "path"]].to_numpy().tolist()


def test_users_text_stays_text_and_a_list_that_no_longer_holds_is_removed(tmp_path):
    write_skipped(tmp_path, [Skipped("m.csv", "2", "=1+1", "@SUM(A1)", "=1+1 is not an image")])
    assert (tmp_path / "skipped.csv").read_text().splitlines()[1] == "m.csv,2,./=1+1,'@SUM(A1),'=1+1 is not an image"
    write_skipped(tmp_path, [])
    assert not (tmp_path / "skipped.csv").exists()


@pytest.mark.parametrize("command", ["audit", "evaluate", "adapt"])
def test_each_command_names_the_setting_and_lists_what_it_skips(command, small_run, untidy, tmp_path):
    data = [untidy] if command == "audit" else [small_run, "--data", untidy]
    words = [command, *data, "--out", tmp_path / "out"]
    assert "--data.skip_bad true" in chestlab(*words).err
    succeed(*words, *SKIP)
    assert skipped_in(tmp_path / "out") == [["2", "gone.png"], ["3", "broken.png"]]


@pytest.mark.parametrize("command", ["evaluate", "adapt"])
def test_rows_that_the_map_drops_block_nothing(command, small_run, second_ct, tmp_path):
    bad_rows = [["gone.png", "other", "M"], ["broken.png", "other", "M"]]
    data = write_manifest(shutil.copytree(second_ct, tmp_path / "data"), bad_rows)
    succeed(command, small_run, "--data", data, "--map", "other=", "--out", tmp_path / "out")
    assert set(read_csv(tmp_path / "out/splits.csv")["label"]) == {"covid", "non_covid"}
    assert not (tmp_path / "out/skipped.csv").exists()


@pytest.mark.slow
def test_a_run_with_folds_on_workers_lists_what_it_skips_and_resumes(untidy, tmp_path):
    words = smoke("probe", untidy, tmp_path / "run", *SKIP, "--folds", "2", "--workers", "2", "--evaluation.by", "sex")
    succeed(*words)
    assert "Columns not used" not in (tmp_path / "run/metrics.json").read_text()
    (tmp_path / "run/skipped.csv").unlink()
    succeed(*words)
    assert skipped_in(tmp_path / "run") == [["2", "gone.png"], ["3", "broken.png"]]
