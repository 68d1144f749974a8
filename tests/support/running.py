"""Driving the real command line, in this process or in others."""

import contextlib
import io
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

from chestlab.experiments.cli import main

RESULTS = ["predictions.csv", "metrics.json", "model/weights.safetensors"]
COMPLETE = [*RESULTS, "config.yaml", "splits.csv", "report.html", "model/model.json"]


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


def chestlab(*words):
    out, err = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        code = main([str(word) for word in words])
    return Outcome(code, out.getvalue(), err.getvalue())


def succeed(*words):
    outcome = chestlab(*words)
    assert outcome.code == 0, outcome.err
    return outcome.out


def smoke(recipe, data, out, *options):
    return ["run", recipe, "--profile", "smoke", "--data", data, "--out", out, *options]


def read_json(path):
    return json.loads(Path(path).read_text())


def results(folder):
    return {name: (folder / name).read_bytes() for name in RESULTS}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Job:
    """A command in a process of its own. Leaving the `with` block kills whatever it started."""

    def __init__(self, words, *, launcher=("-m", "chestlab"), env=None, cwd=None, wrapper=()):
        self.marker = f"job-{time.monotonic_ns()}"
        self.log = ""
        # This process's wandb service would outlive a killed job, and keep its run's id taken.
        inherited = {name: value for name, value in os.environ.items() if name != "WANDB_SERVICE"}
        self.process = subprocess.Popen(
            [*wrapper, sys.executable, *map(str, launcher), *map(str, words)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            cwd=cwd,
            env=inherited | {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1", "TEST_JOB": self.marker} | (env or {}),
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for pid in self.processes():
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        self.process.wait()
        self.process.stdout.close()

    def processes(self):
        """Its living processes, with their environments."""
        found = {}
        for entry in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                if f"TEST_JOB={self.marker}" in (environment := entry.read_text(errors="replace").split("\0")):
                    found[int(entry.parent.name)] = environment
        return found

    def wait_for(self, text):
        for line in self.process.stdout:
            self.log += line
            if text in line:
                return
        raise AssertionError(f"The job ended without saying '{text}':\n{self.log}")

    def finish(self, timeout=300):
        self.log += self.process.communicate(timeout=timeout)[0]
        return self.process.returncode

    def succeed(self):
        assert self.finish() == 0, self.log
        return self.log


def succeed_in_process(words, **options):
    with Job(words, **options) as job:
        return job.succeed()


def torchrun(*options):
    return ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", *options]


def wandb_records(folder):
    """What the real client wrote offline, for each time that it was started."""
    sessions = []
    for file in sorted(folder.glob("wandb/offline-run-*/run-*.wandb")):
        command = [sys.executable, "-m", "wandb", "leet", "inspect", "--json", str(file)]
        lines = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout.splitlines()
        sessions.append([json.loads(line) for line in lines])
    return sessions


def wandb_ids(folder):
    return [file.stem.removeprefix("run-") for file in folder.glob("wandb/offline-run-*/run-*.wandb")]
