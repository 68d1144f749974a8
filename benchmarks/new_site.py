"""What the guard marks, and what adapting gains, for each model of a run with `--leave-out site`.

python -m benchmarks.new_site RUN MANIFEST [--others FOLDER...]
"""

import argparse
import contextlib
import io
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from sklearn.metrics import balanced_accuracy_score

import chestlab
from chestlab.datamodules.image_set import ImageSet, load_images
from chestlab.datamodules.layouts import find_samples
from chestlab.experiments.distributed.cluster import Cluster
from chestlab.experiments.evaluation.scoring import run_model
from chestlab.experiments.model.batching import as_input
from chestlab.experiments.model.features import FeatureStore
from chestlab.experiments.model.model import Model

_DRAWS, _IMAGES, _MOST_OTHERS = 5, 40, 300
_CPU = torch.device("cpu")


def guard_shares(model: Model, own: ImageSet, site: ImageSet, others: list[Path]) -> dict[str, float]:
    films = own.pixels(slice(None))
    sets = {"own validation": films, "inverted": 255 - films, "upside down": films[:, ::-1, ::-1].copy()}
    sets |= {"the new site": site.pixels(slice(None)), "blank": np.zeros_like(films) + films[:, :1, :1]}
    for folder in others:
        table = find_samples(folder, labelled=False)
        table.samples[:] = table.samples[:: max(1, len(table.samples) // _MOST_OTHERS)]
        sets["/".join(folder.parts[-2:])] = load_images(table, model.card.preprocessing).pixels(slice(None))
    return {name: round(model.screen(as_input(one, _CPU))[0].float().mean().item(), 3) for name, one in sets.items()}


def gains(fold: Path, site: ImageSet, scratch: Path) -> dict[str, float]:
    """From adapting with labels, in balanced accuracy on the site's other images, as a mean over the draws."""
    store, rows = FeatureStore(Cluster(_CPU)), site.rows.assign(path=[site.table.root / p for p in site.rows["path"]])

    def score(run: Path, left_out: pd.Index) -> float:
        predictions = run_model(Model.load(run), site.where(~rows.index.isin(left_out)), store).predictions
        return balanced_accuracy_score(predictions.label, predictions.predicted)

    found = []
    for draw in range(_DRAWS):
        chosen = rows.sample(frac=1, random_state=draw)[["path", "label"]][:_IMAGES]
        chosen.to_csv(scratch / "list.csv", index=False)
        started = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()):
            adapted = chestlab.adapt(fold, scratch / "list.csv", out=scratch / f"model-{draw}").path
        seconds = time.perf_counter() - started
        gain = 100 * (score(adapted, chosen.index) - score(fold, chosen.index))
        found.append({f"{_IMAGES} labels": gain, "seconds": seconds})
    return {"before": round(100 * score(fold, pd.Index([])), 1), **pd.DataFrame(found).mean().round(1)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("manifest", type=Path)
    parser.add_argument("--others", type=Path, nargs="*", default=[])
    arguments = parser.parse_args()
    for fold in sorted(arguments.run.glob("folds/*")):
        model, splits = Model.load(fold), pd.read_csv(fold / "splits.csv")
        images = load_images(find_samples(arguments.manifest.resolve()), model.card.preprocessing)
        images = images.assign(group=splits["group"])
        own, site = (images.where(splits["split"] == side) for side in ("val", "test"))
        print(model.card.split, json.dumps(guard_shares(model, own, site, arguments.others)), flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            print(json.dumps(gains(fold, site, Path(scratch))), flush=True)


if __name__ == "__main__":
    main()
