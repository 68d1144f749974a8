"""Nothing of the user's is replaced, and what is damaged is made again or named."""

import shutil

import pandas as pd
import pytest

from tests.support.running import chestlab, results, smoke, succeed


@pytest.fixture
def run(small_run, tmp_path):
    return shutil.copytree(small_run, tmp_path / "run")


def annotate(path):
    pd.read_csv(path).assign(reviewed="yes").to_csv(path, index=False)
    return path.read_bytes()


def cut(path, share=0.5):
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])


def test_each_command_replaces_its_own_output_and_nothing_else(small_run, ct, tmp_path):
    study = [
        "study",
        "split",
        "--profile",
        "smoke",
        "--data",
        ct,
        "--study",
        "{recipe: probe, seeds: 0, only: Grouped}",
    ]
    commands = {
        "p.csv": ["predict", small_run, ct, "--out", tmp_path / "p.csv"],
        "e/predictions.csv": ["evaluate", small_run, "--data", ct, "--out", tmp_path / "e"],
        "a/audit.html": ["audit", ct, "--out", tmp_path / "a"],
        "s/results.csv": [*study, "--out", tmp_path / "s"],
    }
    for name, words in commands.items():
        succeed(*words)
        succeed(*words)
        changed = (tmp_path / name).read_text() + "my own note\n"
        (tmp_path / name).write_text(changed)
        assert f"{tmp_path / name} would be replaced" in chestlab(*words).err
        assert (tmp_path / name).read_text() == changed
    for name, words in [
        ("results.csv", [*study, "--out", tmp_path]),
        ("m.onnx", ["export", small_run, "--out", tmp_path / "m.onnx"]),
    ]:
        (tmp_path / name).write_text("mine")
        assert "would be replaced" in chestlab(*words).err
        assert (tmp_path / name).read_text() == "mine"


def test_nothing_is_written_into_data(small_run, ct, second_ct, tmp_path):
    (tmp_path / "u").mkdir()
    manifest = tmp_path / "u/splits.csv"
    manifest.write_text("path,label\n" + "".join(f"{file},{file.parts[-3]}\n" for file in second_ct.rglob("*.png")))
    slices = next(second_ct.glob("covid/*"))
    for words in [
        ["evaluate", small_run, "--data", manifest, "--out", manifest.parent],
        ["audit", manifest, "--out", slices / "audit"],
        smoke("probe", manifest, slices / "run"),
        ["predict", small_run, second_ct, "--out", second_ct / "p.csv"],
        ["predict", small_run, second_ct, "--out", tmp_path / "p.csv", "--gradcam", ct / "covid"],
        ["export", small_run, "--out", ct / "m.onnx"],
    ]:
        assert "lies inside the data" in chestlab(*words).err
    words = ["predict", small_run / "model", next(ct.glob("covid/*")), "--out", tmp_path / "p.csv", "--gradcam"]
    assert "holds images that are not earlier overlays" in chestlab(*words, slices).err
    succeed(*words, tmp_path / "overlays")
    succeed(*words, tmp_path / "overlays")


@pytest.mark.parametrize(
    "names",
    [
        ["model/weights.safetensors", "predictions.csv", "trained_on.npy", "report.html", "splits.csv", "config.yaml"],
        ["model/model.json", "metrics.json", "trained_on.json", "stages/head/head.safetensors"],
        ["stages/finetune/done.json", "stages/finetune/last.ckpt", "stages/moco_target/history.csv"],
        ["stages/moco_target/weights.safetensors", "stages/features/features.safetensors", "report.html"],
    ],
)
def test_the_runs_command_makes_damaged_files_again(run, small_run, ct, names):
    for name in names:
        cut(run / name, 0.3)
    succeed(*smoke("tsrnet", ct, run))
    assert results(run) == results(small_run)
    for name in (
        {*names}
        - {"report.html", "stages/moco_target/history.csv"}
        - {"stages/finetune/done.json", "stages/finetune/last.ckpt"}
    ):
        assert (run / name).read_bytes() == (small_run / name).read_bytes()
    assert "Scoring" not in succeed(*smoke("tsrnet", ct, run))


def test_a_flipped_byte_in_the_model_is_mended_and_the_users_notes_stay(run, small_run, ct):
    notes = {name: annotate(run / name) for name in ("predictions.csv", "splits.csv")}
    notes["config.yaml"] = b"# my best run\n" + (run / "config.yaml").read_bytes()
    (run / "config.yaml").write_bytes(notes["config.yaml"])
    weights = run / "model/weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x55")
    succeed(*smoke("tsrnet", ct, run))
    assert weights.read_bytes() == (small_run / "model/weights.safetensors").read_bytes()
    assert {name: (run / name).read_bytes() for name in notes} == notes
    assert "+0.0" in succeed("compare", small_run, run)


def test_a_damaged_stage_is_not_reused(run, small_run, ct, tmp_path):
    cut(run / "stages/head/head.safetensors")
    assert succeed(*smoke("tsrnet", ct, tmp_path / "new", "--reuse", run)).count("reused from") == 3
    assert results(tmp_path / "new") == results(small_run)


@pytest.mark.parametrize("share", [0, 0.5])
@pytest.mark.parametrize(
    "name",
    ["predictions.csv", "splits.csv", "metrics.json", "trained_on.npy", "trained_on.json", "model/weights.safetensors"],
)
def test_other_commands_name_a_damaged_file(run, ct, tmp_path, name, share):
    cut(run / name, share)
    compares = name.endswith(".csv") or name == "metrics.json"
    words = ["compare", run, run] if compares else ["evaluate", run, "--data", ct, "--out", tmp_path / "out"]
    error = chestlab(*words).err
    assert name in error
    assert "damaged" in error


@pytest.mark.parametrize(
    "text",
    [
        "tree: &a [*a]",
        "network: &a {view: *a}",
        "tree: " + "[" * 2000 + "]" * 2000,
        "a0: &a0 [x, x, x, x, x, x, x, x]\n" + "".join(f"a{i + 1}: &a{i + 1} [{f'*a{i}, ' * 8}]\n" for i in range(12)),
        "stages: {head: {hidden: 1000000000}}",
        "stages: {moco_target: {queue_size: 1000000000}}",
        "network: {hidden: [1000000000]}",
        "split: {folds: 1000000000}",
    ],
    ids=range(8),
)
def test_nonsense_is_refused_at_the_start_with_its_limit(ct, tmp_path, text):
    (tmp_path / "mine.yaml").write_text(f"extends: tsrnet\n{text}\n")
    error = chestlab("run", tmp_path / "mine.yaml", "--data", ct, "--out", tmp_path / "run").err
    assert "limit" in error or "less than or equal to" in error
    assert not (tmp_path / "run").exists()
