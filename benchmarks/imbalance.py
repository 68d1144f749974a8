"""How well a rare class is learned: one recipe on X-rays in several proportions, with one test set.

python -m benchmarks.imbalance RADIOGRAPHY OUT [SEED]
"""

import contextlib
import io
import json
import sys
from pathlib import Path

import pandas as pd

import chestlab
from chestlab.datamodules.layouts import find_samples

_TESTED = 100  # of each class
# Normal and COVID images to train and validate on, and whether the classes are balanced
_TRIALS = [(52, 52, True), (520, 52, True), (520, 52, False), (495, 5, True)]


def main(data: Path, out: Path, seed: int) -> None:
    table = find_samples(data, classes=["normal", "covid"])
    rows = pd.DataFrame(table.samples).sample(frac=1, random_state=seed)
    place = rows.groupby("label").cumcount() - _TESTED
    rows = rows.assign(
        path=[table.root.resolve() / path for path in rows["path"]],
        split=place.lt(0).map({True: "test", False: "train"}),
    )
    (out / "lists").mkdir(parents=True, exist_ok=True)
    for normal, covid, balance in _TRIALS:
        name = f"{normal}-{covid}-{'balanced' if balance else 'plain'}-{seed}"
        chosen = place < rows["label"].map({"normal": normal, "covid": covid})
        rows.loc[chosen, ["path", "label", "split"]].to_csv(manifest := out / "lists" / f"{name}.csv", index=False)
        with contextlib.redirect_stdout(io.StringIO()):
            run = chestlab.run(
                "tsrnet",
                data=manifest,
                profile="cpu",
                seed=seed,
                settings={"balance": balance},
                out=out / name,
                reuse=list(out.glob(f"*-{seed}")),
            )
        figures = run.results.test.model_dump(include={"balanced_accuracy", "recall", "specificity", "auc"})
        interval = run.results.test.intervals["balanced_accuracy"]
        print(
            json.dumps({"normal": normal, "covid": covid, "balance": balance, **figures, "interval": interval}),
            flush=True,
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]) if len(sys.argv) > 3 else 0)
