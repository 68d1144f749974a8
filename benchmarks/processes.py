"""Running a contender in a process of its own, with its peer's packages in front of the product's."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from benchmarks.workload import FIGURES_MARK, Workload

ROOT = Path(__file__).parents[1]
# Installed without their dependencies, so that all contenders share one torch, NumPy and BLAS.
PEERS = {
    "bolts": ["lightning-bolts==0.7.0", "pytorch-lightning==1.9.5", "setuptools==79.0.1"],
    "lightly": ["lightly==1.6.0"],
    "pyrcn": ["pyrcn==0.1.0"],
    "hpelm": ["hpelm==1.0.10", "tables", "numexpr", "blosc2", "py-cpuinfo", "ndindex", "msgpack", "fasteners", "six"],
}
RELEASES = {"0.1.0": "a6cf756", "0.3.0": "d4d19de"}  # the peers that are taken from this repository's history


class Contender(NamedTuple):
    function: str  # under benchmarks.contenders
    peer: str | None = None
    ranks: int = 1


class ContenderFailed(RuntimeError):
    pass


def install(peer: str, folder: Path) -> Path:
    """Return the folder of a peer's packages. With `PIP_NO_INDEX` set, one that is missing fails at once."""
    if peer in RELEASES:
        return _check_out(RELEASES[peer], folder / peer) / "src"
    target, wanted = folder / peer, " ".join(PEERS[peer])
    marker = target / "installed.txt"
    if not marker.is_file() or marker.read_text() != wanted:
        command = [sys.executable, "-m", "pip", "install", "--no-deps", "--upgrade", "--target", target, *PEERS[peer]]
        if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
            raise ContenderFailed(result.stderr[-2000:])
        marker.write_text(wanted)
    return target


def _check_out(commit: str, target: Path) -> Path:
    if not target.is_dir():
        archive = subprocess.run(["git", "-C", str(ROOT), "archive", commit], capture_output=True)
        if archive.returncode:
            raise ContenderFailed(archive.stderr.decode())
        target.mkdir(parents=True)
        subprocess.run(["tar", "-x", "-C", str(target)], input=archive.stdout, check=True)
    return target


class Process:
    """A contender's process. It starts with its first round, and sleeps between rounds until it is closed."""

    def __init__(self, contender: Contender, workload: Workload, peers: Path) -> None:
        paths = [install(contender.peer, peers.resolve()), ROOT] if contender.peer else [ROOT]
        env = {"PYTHONPATH": os.pathsep.join(map(str, [*paths, ROOT / "src"]))}
        env["OMP_NUM_THREADS"], launcher = str(max(1, workload.cores // contender.ranks)), []
        if contender.ranks > 1:
            launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
            launcher.append(f"--nproc-per-node={contender.ranks}")
        words = [*launcher, "-m", "benchmarks.contenders", contender.function, json.dumps(asdict(workload))]
        self._errors, self._is_waiting = tempfile.TemporaryFile("w+"), False  # noqa: SIM115 (`close` closes it)
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self._errors}
        self._process = subprocess.Popen([sys.executable, *words], env=os.environ | env, text=True, **pipes)

    def round(self) -> dict[str, float]:
        if self._is_waiting:
            print(file=self._process.stdin, flush=True)
        for line in self._process.stdout:
            if line.startswith(FIGURES_MARK):
                self._is_waiting = True
                return json.loads(line.removeprefix(FIGURES_MARK))
        self._errors.seek(0)
        raise ContenderFailed(self._errors.read()[-2000:])

    def close(self) -> None:
        self._process.communicate()  # the end of its input tells it to exit
        self._errors.close()


def measure(contender: Contender, workload: Workload, peers: Path) -> dict[str, float]:
    """Return the figures of one round in a fresh process."""
    process = Process(contender, workload, peers)
    try:
        return process.round()
    finally:
        process.close()
