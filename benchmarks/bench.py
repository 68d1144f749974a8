"""chestlab beside its peers. The contenders take turns, each in a fresh process, and medians are compared."""

import argparse
import os
import platform
import re
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from benchmarks.processes import PEERS, RELEASED, Contender, ContenderFailed, measure
from benchmarks.workload import Workload
from chestlab.datamodules.phantoms import write_ct_phantoms
from chestlab.experiments.distributed.cluster import Cluster, choose_device
from chestlab.storage import write_json

CONTESTS = {
    "input": {"ours": Contender("ours.loading"), "imagefolder": Contender("plain_torch.loading")},
    "moco": {
        "ours": Contender("ours.moco"),
        "bolts": Contender("with_bolts.moco", "bolts"),
        "lightly": Contender("with_lightly.moco", "lightly"),
    },
    "loop": {
        "ours": Contender("ours.finetuning"),
        "bare": Contender("plain_torch.finetuning"),
        "ours_2_ranks": Contender("ours.finetuning", ranks=2),
    },
    "elm": {
        "ours": Contender("elm.ours"),
        "pyrcn": Contender("elm.pyrcn", "pyrcn"),
        "hpelm": Contender("elm.hpelm", "hpelm"),
        "hpelm_single": Contender("elm.hpelm_single", "hpelm"),
    },
    "predict": {"ours": Contender("commands.predicting"), RELEASED: Contender("commands.predicting", RELEASED)},
    "epochs": {"ours": Contender("commands.short_epochs"), RELEASED: Contender("commands.short_epochs", RELEASED)},
    "workers": {"ours": Contender("commands.two_workers"), "one_worker": Contender("commands.one_worker")},
}
# Ours against the fastest of these that runs.
RATIOS = {
    "input_vs_imagefolder": ("input", ["imagefolder"]),
    "moco_vs_bolts": ("moco", ["bolts"]),
    "moco_vs_lightly": ("moco", ["lightly"]),
    "loop_vs_bare": ("loop", ["bare"]),
    "elm_vs_peer": ("elm", ["pyrcn", "hpelm", "hpelm_single"]),
    "predict_vs_released": ("predict", [RELEASED]),
    "short_epochs_vs_released": ("epochs", [RELEASED]),
    "two_workers_vs_one": ("workers", ["one_worker"]),
}
PARITY_TOLERANCE = 1e-4

Figures = dict[str, float]


def hold_contest(name: str, workload: Workload, rounds: int, peers: Path) -> dict[str, dict[str, Any]]:
    devices = torch.cuda.device_count() if workload.accelerator == "cuda" else workload.cores
    contenders = {key: one for key, one in CONTESTS[name].items() if one.ranks <= devices}
    if name == "workers" and devices < 2:
        return {}
    if name == "predict":
        try:
            measure(Contender("commands.make_model", RELEASED), workload, peers)
        except ContenderFailed:  # a copy of the source without its history
            measure(Contender("commands.make_model"), workload, peers)
    results: dict[str, dict[str, Any]] = {key: {"rounds": []} for key in contenders}
    for number in range(rounds):
        for key in list(contenders)[:: -1 if number % 2 else 1]:
            try:
                results[key]["rounds"].append(figures := measure(contenders[key], workload, peers))
                print(f"{name}, round {number + 1}, {key}: {_listed(figures)}", flush=True)
            except ContenderFailed as error:
                if not contenders.pop(key).peer:
                    raise
                results[key]["failed"] = str(error)
                print(f"{name}: {key} does not run:\n{error}", flush=True)
    for result in results.values():
        if done := result["rounds"]:
            result["median"] = {figure: statistics.median(one[figure] for one in done) for figure in done[0]}
    return results


def ratios(contests: dict[str, dict[str, dict[str, Any]]]) -> dict[str, float | None]:
    """None where no peer ran."""
    found = {}
    for name, (contest, peers) in RATIOS.items():
        if contests.get(contest):
            rates = {key: one["median"]["images_per_second"] for key, one in contests[contest].items() if one["rounds"]}
            fastest = max((rates[peer] for peer in peers if peer in rates), default=None)
            found[name] = fastest and rates["ours"] / fastest
    return found


def bolts_parity(workload: Workload, peers: Path) -> Figures:
    measure(Contender("with_bolts.reference_step", "bolts"), workload, peers)
    figures = measure(Contender("ours.parity"), workload, peers)
    return {name: value for name, value in figures.items() if name.endswith("_difference")}


def main() -> int:
    options = _parser().parse_args()
    device = choose_device()
    on_gpu, peers = device.type == "cuda", options.out / "peers"
    with tempfile.TemporaryDirectory() as scratch:
        workload = Workload(
            data=str(options.data or write_ct_phantoms(Path(scratch, "phantoms"), patients=50, slices=8, size=256)),
            scratch=scratch,
            accelerator=device.type,
            precision=Cluster(device).precision(options.precision),
            cores=len(os.sched_getaffinity(0)),
            image_size=224 if on_gpu else 112,
            batch_size=64 if on_gpu else 32,
            steps=options.steps or (100 if on_gpu else 6),
            compile=options.compile,
        )
        report: dict[str, Any] = {
            "hardware": {"cpu": _processor(), "gpu": torch.cuda.get_device_name() if on_gpu else None},
            "torch": torch.__version__,
            "peers": PEERS,
            "workload": {k: v for k, v in asdict(workload).items() if k != "scratch"} | {"synthetic": not options.data},
            "help_seconds": statistics.median(_help_seconds() for _ in range(5)),
            "contests": {},
        }
        for name in options.only:
            report["contests"][name] = hold_contest(name, workload, options.rounds, peers)
            write_json(options.out / "bench.json", report | {"ratios": ratios(report["contests"])})
        if report["contests"].get("moco", {}).get("bolts", {}).get("rounds"):
            report["bolts_parity"] = bolts_parity(workload, peers)
    report["ratios"] = ratios(report["contests"])
    write_json(options.out / "bench.json", report)

    print(f"\nOn {'real images' if options.data else 'phantoms'}. Above 1, chestlab is faster.")
    for name, ratio in report["ratios"].items():
        print(f"  {name}: {f'{ratio:.2f}' if ratio else 'no peer ran'}")
    print(f"All figures: {options.out / 'bench.json'}")
    if not all(value <= PARITY_TOLERANCE for value in report.get("bolts_parity", {}).values()):
        print(f"Our MoCo step differs from bolts': {_listed(report['bolts_parity'])}", file=sys.stderr)
        return 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="class folders of PNG files; by default, phantoms")
    parser.add_argument("--out", type=Path, default=Path("runs/bench"))
    parser.add_argument("--only", nargs="+", choices=CONTESTS, default=list(CONTESTS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, help="timed training steps a round")
    parser.add_argument("--precision", default="auto", choices=["auto", "32-true", "bf16-mixed", "16-mixed"])
    parser.add_argument("--compile", action="store_true", help="chestlab trains with torch.compile")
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
