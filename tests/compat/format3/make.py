"""Wrote the two archives with chestlab 0.3.0. Do not write them again with a later version.

In a checkout of 0.3.0, with this folder copied there and families_of_transformers.py put into tests/modules:

    python -m tests.compat.format3.make runs
    python -m tests.compat.format3.make transformers    # with transformers 5.0.0
"""

import io
import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from PIL import Image

import chestlab
from chestlab.datamodules.phantoms import write_scan_phantoms
from chestlab.experiments.evaluation import scoring
from tests.chests import draw_xray, save, write_xrays
from tests.compat.format3.commands import ADAPTATIONS, PREDICTED_ON, RUNS, WITH_TRANSFORMERS
from tests.experiments.running import succeed
from tests.modules.families_of_transformers import publish


def write_data() -> None:
    write_xrays(Path("masked"), count=10)
    write_xrays(Path("films"), count=56, first_seed=1000, masks=False)
    for file in write_xrays(Path("new-site"), count=8, first_seed=200, masks=False).rglob("*.png"):
        Image.open(file).point(lambda grey: 255 * (grey / 255) ** 0.4).save(file)
    write_scan_phantoms(Path("volumes"), patients=6, slices=(4, 7), size=32)
    rows = []
    for number in range(60):
        has_effusion, has_drain = number % 2, int(number % 3 == 0)
        pixels = draw_xray(300 + number, bool(has_effusion), shape=(40, 36))[0]
        pixels[8:32, 10:12] |= np.uint8(255 * has_drain)
        save(Path(f"chart/{number}.png"), pixels)
        rows.append([f"{number}.png", has_effusion, -1 if number % 10 == 0 else has_drain])
    pd.DataFrame(rows, columns=["Path", "Effusion", "Drain"]).to_csv("chart/list.csv", index=False)


def write_data_and_transformer() -> None:
    write_xrays(Path("few"), count=12, masks=False)
    publish("vit", "vit")
    Path("vit/preprocessor_config.json").write_text(json.dumps({"image_mean": [0.5] * 3, "image_std": [0.5] * 3}))


def round_guards() -> None:
    """A guard is 1.3 MB that does not compress, in every model. With three significant bits it does."""
    fit_guard = scoring.fit_guard

    def fit_rounded(*sets):
        guard = fit_guard(*sets)
        for matrix in (guard.whitening, guard.hidden_weights):
            mantissa, exponent = matrix.frexp()
            matrix.copy_(torch.ldexp((8 * mantissa).round() / 8, exponent))
        return guard

    scoring.fit_guard = fit_rounded


def pack(archive: Path) -> None:
    """The working folder, with the paths in each config.yaml made relative. Repeated weights are compressed away."""
    for config in Path().rglob("config.yaml"):
        config.write_text(config.read_text().replace(f"{Path.cwd()}/", ""))
    with tarfile.open(archive, "w:xz", preset=9) as packed:
        for file in sorted(Path().rglob("*")):
            if file.is_file() and file.name != ".lock" and (file.suffix != ".ckpt" or "plain" in file.parts):
                if str(Path.cwd()).encode() in file.read_bytes():
                    raise ValueError(f"{file} holds a path of this machine.")
                entry = tarfile.TarInfo(str(file))  # without an owner or a date
                entry.size = file.stat().st_size
                packed.addfile(entry, io.BytesIO(file.read_bytes()))


if __name__ == "__main__":
    if chestlab.__version__ != "0.3.0":
        raise SystemExit("Only chestlab 0.3.0 writes these runs.")
    here, scratch = Path(__file__).resolve().parent, tempfile.mkdtemp()
    os.chdir(scratch)
    write, commands = {
        "runs": (write_data, RUNS | ADAPTATIONS),
        "transformers": (write_data_and_transformer, WITH_TRANSFORMERS),
    }[sys.argv[1]]
    write()
    round_guards()
    for name, command in commands.items():
        print(succeed(*command.split(), "--out", name))
        succeed("predict", name, PREDICTED_ON[name], "--out", f"expected/{name}.csv")
    pack(here / f"{sys.argv[1]}.tar.xz")
    shutil.rmtree(scratch)
