"""Searches on labels that are pure noise: the winner's inner score rises above chance, and its test score must not.

python -m benchmarks.noise_search [--searches 8] [--trials 20]
"""

import argparse
import contextlib
import io
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

import chestlab
from chestlab.datamodules.phantoms import write_xray_phantoms

# Heads that differ much from each other, on a tiny frozen network, so that there is luck to pick from.
SPACE = {
    "stages.head.reducer": ["pca", "ica"],
    "stages.head.components": {"min": 1, "max": 24},
    "stages.head.classifier": ["linear", "elm", "snn"],
    "stages.head.hidden": {"min": 3, "max": 200, "log": True},
}


def search_on_noise(images: Path, folder: Path, seed: int, trials: int) -> dict[str, float]:
    """Label the `images` by the toss of a coin, search in `folder`, and return the AUCs."""
    files = sorted(images.rglob("*.png"))
    labels = np.random.default_rng(seed).permutation(np.resize(["heads", "tails"], len(files)))
    folder.mkdir(parents=True)
    pd.DataFrame({"path": files, "label": labels, "patient": range(len(files))}).to_csv(folder / "a.csv", index=False)
    options = {"profile": "smoke", "data": folder / "a.csv", "seed": seed, "out": folder / "search"}
    with contextlib.redirect_stdout(io.StringIO()):
        result = chestlab.tune("probe", trials=trials, space=SPACE, settings={"split.test": 0.5}, **options)
    inner = result.trials["inner_auc"]
    return {
        "defaults, inner": inner[0],
        "winner, inner": inner[result.winner],
        "defaults, test": result.default_results.test.auc,
        "winner, test": result.results.test.auc,
        "claims a gain": float("gained nothing" not in result.verdict[0]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--searches", type=int, default=8)
    parser.add_argument("--trials", type=int, default=20)
    arguments, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as scratch:
        images = write_xray_phantoms(Path(scratch, "images"), patients=200, classes=["normal"], size=48)
        for seed in range(arguments.searches):
            rows.append(search_on_noise(images, Path(scratch, str(seed)), seed, arguments.trials))
            print(seed, {name: round(float(value), 3) for name, value in rows[-1].items()}, flush=True)
    table = pd.DataFrame(rows)
    margin = stats.t.ppf(0.975, len(table) - 1) * table.sem()
    print(pd.DataFrame({"mean": table.mean(), "low": table.mean() - margin, "high": table.mean() + margin}).round(3))


if __name__ == "__main__":
    main()
