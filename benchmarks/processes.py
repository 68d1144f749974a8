"""Running a contender in a fresh process, with its peer's packages in front of the product's."""

import json
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

from benchmarks.workload import Workload

ROOT = Path(__file__).parents[1]
# Installed without their dependencies, so that all contenders share one torch, NumPy and BLAS.
PEERS = {
    "bolts": ["lightning-bolts==0.7.0", "pytorch-lightning==1.9.5", "setuptools==79.0.1"],
    "lightly": ["lightly==1.6.0"],
    "pyrcn": ["pyrcn==0.1.0"],
    "hpelm": ["hpelm==1.0.10", "tables", "numexpr", "blosc2", "py-cpuinfo", "ndindex", "msgpack", "fasteners", "six"],
}
RELEASED, _RELEASED_COMMIT = "0.1.0", "a6cf756"  # the peer that is taken from this repository's history


class Contender(NamedTuple):
    function: str  # under benchmarks.contenders
    peer: str | None = None
    ranks: int = 1


class ContenderFailed(RuntimeError):
    pass


def install(peer: str, folder: Path) -> Path:
    if peer == RELEASED:
        return _check_out(folder / peer) / "src"
    target, wanted = folder / peer, " ".join(PEERS[peer])
    marker = target / "installed.txt"
    if not marker.is_file() or marker.read_text() != wanted:
        _python(["-m", "pip", "install", "--no-deps", "--upgrade", "--target", str(target), *PEERS[peer]], {})
        marker.write_text(wanted)
    return target


def _check_out(target: Path) -> Path:
    if not target.is_dir():
        archive = subprocess.run(["git", "-C", str(ROOT), "archive", _RELEASED_COMMIT], capture_output=True)
        if archive.returncode:
            raise ContenderFailed(archive.stderr.decode())
        target.mkdir(parents=True)
        subprocess.run(["tar", "-x", "-C", str(target)], input=archive.stdout, check=True)
    return target


def measure(contender: Contender, workload: Workload, peers: Path) -> dict[str, float]:
    paths = [install(contender.peer, peers.resolve()), ROOT] if contender.peer else [ROOT]
    env = {"PYTHONPATH": os.pathsep.join(map(str, [*paths, ROOT / "src"]))}
    launcher = []
    if contender.ranks > 1:
        launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        launcher.append(f"--nproc-per-node={contender.ranks}")
        env["OMP_NUM_THREADS"] = str(max(1, workload.cores // contender.ranks))
    output = _python([*launcher, "-m", "benchmarks.contenders", contender.function, json.dumps(asdict(workload))], env)
    return json.loads(output.splitlines()[-1])


def _python(words: list[str], env: dict[str, str]) -> str:
    result = subprocess.run([sys.executable, *words], env=os.environ | env, capture_output=True, text=True)
    if result.returncode:
        raise ContenderFailed(result.stderr[-2000:])
    return result.stdout
