"""chestlab beside its peers and its earlier versions. Contenders take turns, and each ratio gets a 95% interval."""

import argparse
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy.stats import t

from benchmarks.contests import CONTESTS
from benchmarks.processes import PEERS, RELEASES, Contender, ContenderFailed, Process, install, measure
from benchmarks.workload import Workload
from chestlab.datamodules.phantoms import write_ct_phantoms
from chestlab.experiments.distributed.cluster import Cluster, choose_device
from chestlab.storage import write_json

PARITY_TOLERANCE = 1e-4
_NEED_WEIGHTS = ("robust", "robust_predict")  # they download DINOv2, so they are held only when asked for

Figures = dict[str, float]
Results = dict[str, dict[str, Any]]  # by contender


def hold_contest(name: str, workload: Workload, options: argparse.Namespace) -> Results:
    contest, peers = CONTESTS[name], options.peers
    contenders = _entrants(name, workload, options)
    if contenders and contest.preparation:
        try:
            measure(contest.preparation, workload, peers)
        except ContenderFailed:  # a copy of the source without its history
            measure(contest.preparation._replace(peer=None), workload, peers)
    # On one core a process can sleep between its rounds, so these are short and many, and a drift hits all alike.
    # Elsewhere a sleeping loader would work ahead unseen, and a sleeping process would hold the GPU.
    stays_warm = contest.stays_warm and workload.on_one_core
    results: Results = {key: {"rounds": []} for key in contenders}
    warm, started = dict[str, Process](), time.monotonic()
    with ExitStack() as stack:
        for number in range(options.rounds or (12 if stays_warm else 3)):
            if number and (time.monotonic() - started) * (number + 1) / number > 60 * options.minutes:
                break
            for key in list(contenders)[:: -1 if number % 2 else 1]:
                try:
                    if stays_warm and key not in warm:
                        warm[key] = stack.enter_context(closing(Process(contenders[key], workload, peers)))
                    figures = warm[key].round() if stays_warm else measure(contenders[key], workload, peers)
                except ContenderFailed as error:
                    if key == "ours":
                        raise
                    del contenders[key]
                    results[key]["failed"] = str(error)
                    print(f"{name}: {key} does not run:\n{error}", flush=True)
                else:
                    results[key]["rounds"].append(figures)
                    print(f"{name}, round {number + 1}, {key}: {_listed(figures)}", flush=True)
    for result in results.values():
        if done := result["rounds"]:
            result["median"] = {figure: statistics.median(one[figure] for one in done) for figure in done[0]}
    return results


def _entrants(name: str, workload: Workload, options: argparse.Namespace) -> dict[str, Contender]:
    on_gpu = workload.accelerator == "cuda"
    devices = torch.cuda.device_count() if on_gpu else workload.cores
    if name == "workers" and devices < 2:
        return {}
    left_out = {
        *options.without,
        *([] if on_gpu else ["cuda_graphs"] if options.compile else ["cuda_graphs", "compiled"]),
    }
    return {key: one for key, one in CONTESTS[name].contenders.items() if one.ranks <= devices and key not in left_out}


def paired_ratio(ours: list[float], theirs: list[float]) -> dict[str, float | None]:
    """The geometric mean of each round's ratio, with Student's 95% interval. One round gives no interval."""
    logs = np.log(np.divide(ours[: len(theirs)], theirs))
    ratio = {"ratio": float(np.exp(logs.mean())), "low": None, "high": None, "rounds": len(logs)}
    if len(logs) > 1:
        reach = t.ppf(0.975, len(logs) - 1) * logs.std(ddof=1) / len(logs) ** 0.5
        ratio |= {"low": float(np.exp(logs.mean() - reach)), "high": float(np.exp(logs.mean() + reach))}
    return ratio


def ratios(contests: dict[str, Results]) -> dict[str, dict[str, float | None] | None]:
    """Ours against each other contender, or None where that did not run."""
    found = {}
    for name, results in contests.items():
        rates = {key: [one["images_per_second"] for one in result["rounds"]] for key, result in results.items()}
        for key in (key for key in rates if key != "ours"):
            found[f"{name}_vs_{key}"] = paired_ratio(rates["ours"], rates[key]) if rates[key] else None
    return found


def bolts_parity(workload: Workload, peers: Path) -> Figures:
    measure(Contender("with_bolts.reference_step", "bolts"), workload, peers)
    figures = measure(Contender("ours.parity"), workload, peers)
    return {name: value for name, value in figures.items() if name.endswith("_difference")}


def main() -> int:
    options = _parser().parse_args()
    if options.install:
        for peer in [*PEERS, *RELEASES]:
            print(install(peer, options.peers))
        return 0
    if options.one_core:
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    device = choose_device("cpu" if options.one_core else "auto")
    on_gpu = device.type == "cuda"
    with tempfile.TemporaryDirectory() as scratch:
        data = options.data or write_ct_phantoms(Path(scratch, "phantoms"), patients=50, slices=8, size=256)
        workload = Workload(
            data=str(data),
            scratch=scratch,
            accelerator=device.type,
            precision=Cluster(device).precision(options.precision),
            cores=len(os.sched_getaffinity(0)),
            image_size=224 if on_gpu else 112,
            batch_size=options.batch_size or (64 if on_gpu else 32),
            steps=options.steps or (100 if on_gpu else 1 if options.one_core else 6),
            images=options.images,
            segmenter=options.mask_data and str(options.mask_data),
        )
        report: dict[str, Any] = {
            "hardware": {"cpu": _processor(), "gpu": torch.cuda.get_device_name() if on_gpu else None},
            "torch": torch.__version__,
            "peers": PEERS | RELEASES,
            "clock": "CPU time" if workload.on_one_core else "wall clock",
            "workload": {k: v for k, v in asdict(workload).items() if k != "scratch"} | {"synthetic": not options.data},
            "help_seconds": statistics.median(_help_seconds() for _ in range(5)),
            "contests": {},
        }
        for name in options.only:
            report["contests"][name] = hold_contest(name, workload, options)
            write_json(options.out / "bench.json", report | {"ratios": ratios(report["contests"])})
        if report["contests"].get("moco", {}).get("bolts", {}).get("rounds"):
            report["bolts_parity"] = bolts_parity(workload, options.peers)
    report["ratios"] = ratios(report["contests"])
    write_json(options.out / "bench.json", report)

    print(f"\nOn {'real images' if options.data else 'phantoms'}, by {report['clock']}. Above 1, ours is faster.")
    for name, one in report["ratios"].items():
        interval = f" ({one['low']:.2f} to {one['high']:.2f})" if one and one["low"] else ""
        print(f"  {name}: {one['ratio']:.2f}{interval}, {one['rounds']} rounds" if one else f"  {name}: did not run")
    print(f"All figures: {options.out / 'bench.json'}")
    if not all(value <= PARITY_TOLERANCE for value in report.get("bolts_parity", {}).values()):
        print(f"Our MoCo step differs from bolts': {_listed(report['bolts_parity'])}", file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser, usual = argparse.ArgumentParser(description=__doc__), [one for one in CONTESTS if one not in _NEED_WEIGHTS]
    parser.add_argument("--data", type=Path, help="class folders of images; by default, phantoms")
    parser.add_argument("--mask-data", type=Path, help="a run of `lungs` for `robust`; by default it sees whole images")
    parser.add_argument("--out", type=Path, default=Path("runs/bench"))
    parser.add_argument("--peers", type=Path, default=Path("runs/bench/peers"), help="where the peers are installed")
    parser.add_argument("--install", action="store_true", help="only install the peers, for a later run offline")
    parser.add_argument("--only", nargs="+", choices=CONTESTS, default=usual, help="the contests to hold")
    parser.add_argument("--without", nargs="+", default=[], help="contenders to leave out")
    parser.add_argument("--one-core", action="store_true", help="use one core, and time by CPU time")
    parser.add_argument("--rounds", type=int, help="by default 3, or 12 where processes stay warm")
    parser.add_argument("--minutes", type=float, default=np.inf, help="begin no round that would end after this long")
    parser.add_argument("--steps", type=int, help="timed training steps a round")
    parser.add_argument("--batch-size", type=int)
    parser.add_argument("--images", type=int, default=20_000, help="phantoms in the contests `search` and `start`")
    parser.add_argument("--precision", default="auto", choices=["auto", "32-true", "bf16-mixed", "16-mixed"])
    parser.add_argument("--compile", action="store_true", help="measure torch.compile on a CPU too")
    return parser


def _help_seconds() -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, "-m", "chestlab", "--help"], check=True, capture_output=True)
    return time.perf_counter() - started


def _processor() -> str:
    named = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return named[1] if named else platform.machine()


def _listed(figures: Figures) -> str:
    return ", ".join(f"{name} {value:.4g}" for name, value in figures.items())


if __name__ == "__main__":
    sys.exit(main())
