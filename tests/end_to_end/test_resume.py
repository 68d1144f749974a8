import random
import shutil
import signal
import time

import pandas as pd
import pytest
import torch
from safetensors.torch import load_file

from chestlab.experiments.training.callbacks import EpochRecord
from tests.support.files import write_pictures
from tests.support.running import Job, chestlab, read_json, results, smoke, succeed, succeed_in_process


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_changed_setting_or_changed_data_is_refused_and_nothing_is_lost(small_run, ct, tmp_path):
    run, data = shutil.copytree(small_run, tmp_path / "run"), shutil.copytree(ct, tmp_path / "data")
    assert "already done" in succeed(*smoke("tsrnet", data, run))  # the same data in another place
    before = contents(run)
    assert (
        "stages.head.components was 16 and is now 2"
        in chestlab(*smoke("tsrnet", data, run, "--stages.head.components", 2)).err
    )
    write_pictures(data, ["covid/phantom-000/0.png"])
    assert "the images, their labels or their split have changed" in chestlab(*smoke("tsrnet", data, run)).err
    assert contents(run) == before


@pytest.mark.slow
def test_reuse_trains_only_what_changed_and_the_new_folder_stands_alone(small_run, ct, tmp_path):
    donor = shutil.copytree(small_run, tmp_path / "donor")
    words = smoke("tsrnet", ct, tmp_path / "snn", "--stages.head.classifier", "snn")
    printed = succeed(*words, "--reuse", donor)
    assert (printed.count("reused from"), "epoch" in printed) == (3, False)
    printed = succeed(*smoke("tsrnet", ct, tmp_path / "longer", "--stages.finetune.epochs", 3, "--reuse", donor))
    assert [line.split(":")[0] for line in printed.splitlines() if "reused" in line] == ["Stage moco_target"]

    shutil.rmtree(donor)
    expected = results(tmp_path / "snn")
    (tmp_path / "snn/metrics.json").unlink()
    succeed(*words)
    assert results(tmp_path / "snn") == expected
    succeed(*smoke("tsrnet", ct, tmp_path / "fresh", "--stages.head.classifier", "snn"))
    assert results(tmp_path / "fresh") == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "target",
    [
        "stages/finetune/.last.ckpt.partial",
        "stages/finetune/.history.csv.partial",
        "model/.weights.safetensors.partial",
    ],
)
def test_a_full_disk_is_named_and_the_run_then_resumes_to_the_same_result(small_run, ct, tmp_path, target):
    shutil.copy(small_run / "run.json", tmp_path)
    (tmp_path / target).parent.mkdir(parents=True)
    (tmp_path / target).symlink_to("/dev/full")
    outcome = chestlab(*smoke("tsrnet", ct, tmp_path))
    assert (outcome.code, "No space left on device" in outcome.err) == (1, True)
    assert not (tmp_path / "metrics.json").exists()
    printed = succeed(*smoke("tsrnet", ct, tmp_path))
    assert "Stage moco_target: already done" in printed
    assert ("resuming" in printed) == ("history" in target)
    assert results(tmp_path) == results(small_run)
    assert pd.read_csv(tmp_path / "stages/finetune/history.csv")["epoch"].tolist() == [1, 2]


def test_a_failed_second_node_does_not_cost_the_first(xray, tmp_path):
    diverge = ["--stages.finetune.nodes.pneumonia.optimizer", "{name: sgd, lr: 1e30}"]
    outcome = chestlab(*smoke("hierarchical", xray, tmp_path / "failed", *diverge))
    assert outcome.code == 1
    assert "Stage finetune.pneumonia diverged" in outcome.err
    assert "learning rate" in outcome.err
    assert not (tmp_path / "failed/stages/finetune.pneumonia/last.ckpt").exists()
    printed = succeed(*smoke("hierarchical", xray, tmp_path / "next", "--reuse", tmp_path / "failed"))
    assert "Stage finetune.root: reused" in printed


def test_the_kept_epoch_is_the_best_on_validation_data(ct, tmp_path):
    succeed(*smoke("finetune", ct, tmp_path, "--stages.finetune.epochs", 6))
    stage = tmp_path / "stages/finetune"
    scores = pd.read_csv(stage / "history.csv").set_index("epoch")["val/balanced_accuracy"]
    assert read_json(stage / "done.json")["kept_epoch"] == scores[::-1].idxmax()


@pytest.mark.slow
def test_sigkill_in_every_stage_changes_no_bit_of_the_result(ct, second_ct, tmp_path):
    epochs = [
        word for s in ("moco_unlabeled", "moco_target", "pretrain", "finetune") for word in (f"--stages.{s}.epochs", 5)
    ]

    def words(name):
        return smoke(
            "tsrnet",
            ct,
            tmp_path / name,
            "--unlabeled",
            second_ct,
            "--pretrain-data",
            second_ct,
            "--hardware.accelerator",
            "cpu",
            *epochs,
        )

    succeed_in_process(words("undisturbed"))
    moments, log = random.Random(0), ""
    for stage in ["moco_unlabeled", "moco_target", "pretrain", "finetune", "features", "head", None]:
        with Job(words("killed")) as job:
            job.wait_for(f"Stage {stage}" if stage else "Scoring")
            if stage not in ("features", "head", None):
                job.wait_for(f"epoch {moments.randint(1, 3)}/")
            time.sleep(moments.uniform(0, 0.1 if stage else 0.6))
            job.process.kill()
            assert job.finish() == -signal.SIGKILL
        log += job.log
    succeed_in_process(words("killed"))
    assert log.count("resuming") >= 3
    assert results(tmp_path / "killed") == results(tmp_path / "undisturbed")
    assert not list((tmp_path / "killed").rglob("*.partial"))


@pytest.mark.slow
def test_a_second_launch_into_the_folder_is_refused_and_sigterm_is_a_failure(ct, tmp_path):
    words = smoke("finetune", ct, tmp_path, "--stages.finetune.epochs", 10_000)
    with Job(words) as job:
        job.wait_for("epoch 1/")
        assert "Another chestlab process is using" in chestlab(*words).err
        assert job.process.poll() is None
        job.process.terminate()
        assert job.finish(timeout=60) != 0


def test_the_average_is_of_the_second_half_of_the_epochs_across_an_interruption(ct, tmp_path, monkeypatch):
    after_epoch, record = [], EpochRecord.on_train_epoch_end

    def interrupt_once(callback, trainer, module):
        record(callback, trainer, module)
        after_epoch.append({key: value.cpu().clone() for key, value in module.network.state_dict().items()})
        if len(after_epoch) == 4:
            raise OSError("power cut")

    monkeypatch.setattr(EpochRecord, "on_train_epoch_end", interrupt_once)
    words = smoke("finetune", ct, tmp_path, "--stages.finetune", "{epochs: 6, keep: average}")
    assert "power cut" in chestlab(*words).err
    assert "resuming" in succeed(*words)
    assert len(after_epoch) == 6
    assert "mean of 4 to 6" in (tmp_path / "report.html").read_text()
    for key, kept in load_file(tmp_path / "stages/finetune/weights.safetensors").items():
        if kept.is_floating_point():
            torch.testing.assert_close(kept, torch.stack([weights[key] for weights in after_epoch[3:]]).mean(dim=0))


@pytest.mark.slow
def test_another_split_reuses_unlabelled_pretraining_and_gets_the_same_result(ct, second_ct, tmp_path):
    def words(name, split_seed):
        return smoke("tsrnet", ct, tmp_path / name, "--unlabeled", second_ct, "--split.seed", split_seed)

    succeed(*words("first", 0))
    printed = succeed(*words("reusing", 1), "--reuse", tmp_path / "first")
    assert [line.split(":")[0] for line in printed.splitlines() if "reused" in line] == ["Stage moco_unlabeled"]
    succeed(*words("fresh", 1))
    assert results(tmp_path / "reusing") == results(tmp_path / "fresh")
