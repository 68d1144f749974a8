"""Folds and a study's runs side by side."""

import os
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import yaml

from chestlab.errors import ChestlabError
from chestlab.experiments.config.schema import HardwareSettings
from chestlab.experiments.distributed import workers
from chestlab.experiments.distributed.workers import open_workers, slurm_options
from chestlab.experiments.run.side_by_side import Job as WorkersJob
from chestlab.experiments.run.side_by_side import _Stage, run_side_by_side
from chestlab.experiments.store.folder import RunFolder
from tests.end_to_end.test_launch import CPU, assert_all_gone
from tests.support.running import Job, chestlab, read_json, results, smoke, succeed

# Runs the job's script at once and in the background, and keeps it for the test to read.
SBATCH = """#!/bin/bash
cp "$1" "$(dirname "$0")/submitted-$$"
SLURM_JOB_ID=$$ SLURM_NTASKS=1 SLURM_PROCID=0 SLURM_LOCALID=0 bash "$1" >/dev/null 2>&1 &
echo "Submitted batch job $$"
"""
SRUN = '#!/bin/bash\nwhile [[ "$1" != *python* ]]; do shift; done\nexec "$@"\n'


@pytest.fixture
def as_many_threads(monkeypatch):
    """Sums depend on the number of threads in their last bits."""
    monkeypatch.setenv("OMP_NUM_THREADS", str(torch.get_num_threads()))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--workers", 2], "are for --folds"),
        (["--workers", 2, "--folds", 2, "--devices", 2], "leave out --devices"),
        (["--folds", 2, "--hardware.slurm.partition", "gpu"], "has no sbatch"),
    ],
)
def test_what_cannot_go_side_by_side_is_refused(ct, tmp_path, monkeypatch, options, message):
    monkeypatch.setenv("PATH", str(tmp_path))
    assert message in chestlab(*smoke("finetune", ct, tmp_path / "run", *options)).err
    assert not (tmp_path / "run").exists()


def test_each_worker_sees_one_of_the_jobs_gpus(monkeypatch):
    monkeypatch.setattr(workers, "choose_device", lambda *_, **__: torch.device("cuda"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,5,7")
    assert [env["CUDA_VISIBLE_DEVICES"] for env in workers.worker_environments(2, "auto")] == ["2", "5"]


def test_a_run_that_waits_for_a_shared_stage_leaves_its_worker_to_another_and_outlives_the_failure(tmp_path):
    order = []

    def job(name, key):
        def work():
            order.append(name)
            if name == "first":
                raise ChestlabError("It diverged.")

        return WorkersJob(name, work, [_Stage(key, RunFolder(tmp_path / name), "moco")], True)

    def start(work, *_):
        return SimpleNamespace(done=lambda: True, result=work)

    jobs = [job("first", "shared"), job("second", "shared"), job("third", "own")]
    with pytest.raises(ChestlabError, match=r"(?s)1 of 3 runs failed.*first: It diverged"):
        run_side_by_side(jobs, SimpleNamespace(count=2, start=start), tmp_path)
    assert order == ["first", "third", "second"]


@pytest.mark.slow
@pytest.mark.usefixtures("as_many_threads")
def test_folds_equal_the_serial_ones_though_a_worker_is_killed_and_share_their_pretraining(ct, second_ct, tmp_path):
    def words(name, *options):
        return smoke("tsrnet", ct, tmp_path / name, *CPU, "--folds", 3, "--unlabeled", second_ct, *options)

    succeed(*words("serial"))
    env, log = {"OMP_NUM_THREADS": os.environ["OMP_NUM_THREADS"]}, tmp_path / "parallel/workers/fold-1.log"
    with Job(words("parallel", "--workers", 2), env=env) as job:
        job.wait_for("fold 1: started")
        while not (log.exists() and "epoch" in log.read_text()):
            time.sleep(0.05)
        (worker,) = (pid for pid in job.processes() if log in map(Path.resolve, Path(f"/proc/{pid}/fd").iterdir()))
        os.kill(worker, signal.SIGKILL)
        assert job.finish() == 1
        assert_all_gone(job)
    assert "1 of 3 runs failed" in job.log
    assert "Warning" not in job.log
    assert [RunFolder(tmp_path / "parallel").fold(number).is_finished for number in range(3)] == [True, False, True]
    succeed(*words("parallel"))  # the number of workers is no part of the run
    assert results(tmp_path / "parallel") == results(tmp_path / "serial")
    shared = [read_json(tmp_path / f"parallel/folds/{number}/stages/moco_unlabeled/done.json") for number in range(3)]
    assert [one.get("reused", False) for one in shared] == [False, True, True]


@pytest.mark.slow
@pytest.mark.usefixtures("as_many_threads")
def test_a_study_through_submitit_equals_the_serial_one(ct, tmp_path, monkeypatch):
    programs = tmp_path / "bin"
    programs.mkdir()
    for name, script in {"sbatch": SBATCH, "srun": SRUN, "sacct": "#!/bin/sh\n", "scancel": "#!/bin/sh\n"}.items():
        (programs / name).write_text(script)
        (programs / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(programs), prepend=os.pathsep)
    variants = {"ELM": {}, "SNN": {"stages.head.classifier": "snn"}}
    (tmp_path / "heads.yaml").write_text(yaml.safe_dump({"recipe": "tsrnet", "variants": variants, "seeds": [0]}))
    words = ["study", tmp_path / "heads.yaml", "--profile", "smoke", "--data", ct, "--out"]
    on_slurm = ["--workers", 2, "--hardware.slurm.partition", "gpu", "--hardware.slurm.time", "12:00:00"]

    succeed(*words, tmp_path / "serial")
    succeed(*words, tmp_path / "slurm", *on_slurm)
    for variant in ("elm", "snn"):
        assert results(tmp_path / f"slurm/{variant}/seed-0") == results(tmp_path / f"serial/{variant}/seed-0")
    assert read_json(tmp_path / "slurm/snn/seed-0/stages/finetune/done.json")["reused"]
    assert "0 of 2 runs to do" in succeed(*words, tmp_path / "slurm", *on_slurm)
    scripts = [script.read_text() for script in programs.glob("submitted-*")]
    wanted = ("--partition=gpu", "--gpus-per-node=1", "--time=720")
    assert [all(option in script for option in wanted) for script in scripts] == [True, True]


@pytest.mark.parametrize(
    ("time", "minutes"),
    [(90, 90), ("90", 90), ("1:30", 2), ("12:00:00", 720), ("2-0", 2880), ("1-2:03", 1563), ("1-00:00:01", 1441)],
)
def test_a_time_limit_reaches_submitit_in_minutes(time, minutes):
    assert slurm_options(HardwareSettings(slurm={"time": time}))["time"] == minutes


@pytest.mark.parametrize("option", [{"time": "two hours"}, {"time": "-5"}, {"max_num_timeout": "many"}])
def test_a_slurm_option_that_cannot_be_read_is_refused(option):
    with pytest.raises(ChestlabError, match=next(iter(option))):
        slurm_options(HardwareSettings(slurm=option))


def test_a_submitted_job_knows_its_limit_and_how_often_to_requeue(tmp_path, monkeypatch):
    from submitit.core.utils import DelayedSubmission

    for name, script in {"sbatch": "echo Submitted batch job 7", "srun": "", "sacct": "", "scancel": ""}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    with open_workers(HardwareSettings(slurm={"time": "2:00:00", "max_num_timeout": 9})) as workers:
        submitted = DelayedSubmission.load(workers.start(str, 0, tmp_path).paths.submitted_pickle)
    assert (submitted._timeout_min, submitted._timeout_countdown) == (120, 9)
