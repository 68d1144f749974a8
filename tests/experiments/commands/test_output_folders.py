"""`adapt`, `evaluate` and `audit` replace only their own output, and know it again after being killed."""

import shutil
from pathlib import Path

import pytest

from chestlab.errors import ChestlabError
from chestlab.experiments.store.output_folder import OutputFolder
from tests.compat.test_format_1 import contents
from tests.support.running import chestlab, succeed

NAMES = ["a.txt", "b.txt", "model/c.txt"]


def write(folder, holds="a result", **origin):
    output = OutputFolder(folder, holds, NAMES, origin)
    output.check([])
    with output.writing() as staging:
        (staging / "model").mkdir()
        for name in NAMES:
            (staging / name).write_text(f"{name} of {origin}")


@pytest.mark.parametrize("moves", range(len(NAMES) + 1))
def test_a_command_that_is_killed_between_any_two_files_can_be_run_again(tmp_path, monkeypatch, moves):
    replace, moved = Path.replace, []

    def replace_after_a_snapshot(source, target):
        if len(moved) == moves:  # the folder as a kill would leave it, with no cleaning up
            shutil.copytree(tmp_path / "whole", tmp_path / "killed")
        moved.append(target)
        return replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", replace_after_a_snapshot)
        write(tmp_path / "whole", model=1)
    write(tmp_path / "killed", model=1)
    assert [(tmp_path / "killed" / name).read_text() for name in NAMES] == [
        (tmp_path / "whole" / name).read_text() for name in NAMES
    ]
    assert not (tmp_path / "killed/.chestlab-partial").exists()


def test_other_results_are_refused_and_stay(tmp_path):
    write(tmp_path, model=1, data=1)
    before = contents(tmp_path)
    with pytest.raises(ChestlabError, match=r"differs in data\."):
        write(tmp_path, model=1, data=2)
    with pytest.raises(ChestlabError, match="something other than a report"):
        write(tmp_path, "a report", model=1, data=1)
    (tmp_path / ".chestlab-origin.json").unlink()
    with pytest.raises(ChestlabError, match="no record"):
        write(tmp_path, model=1, data=1)
    assert contents(tmp_path) == before


def test_adapt_and_evaluate_keep_each_others_results_and_other_models(small_run, ct, second_ct, tmp_path):
    scored, adapted, data = tmp_path / "scored", tmp_path / "adapted", ["--data", second_ct]
    succeed("evaluate", small_run, *data, "--out", scored)
    for _ in range(2):
        succeed("adapt", small_run, *data, "--out", adapted, "--ignore-labels")
    before = contents(tmp_path)
    for words, out, cause in [
        (["adapt", small_run, *data, "--ignore-labels"], scored, "other than an adapted model"),
        (["adapt", small_run, *data], adapted, "differs in the labels."),
        (["adapt", small_run, "--data", ct, "--ignore-labels"], adapted, "differs in the images."),
        (["evaluate", small_run, *data], adapted, "other than an evaluation"),
        (["evaluate", adapted, *data], scored, "differs in the model."),
        (["evaluate", small_run, "--data", ct], scored, "differs in the data."),
    ]:
        assert cause in chestlab(*words, "--out", out).err
    assert contents(tmp_path) == before
    other = shutil.copytree(adapted, tmp_path / "other")
    assert "differs in the model." in chestlab("adapt", other, *data, "--ignore-labels", "--out", adapted).err
