"""Images a second of MoCo and finetuning with RANet, on one GPU and on all that are present.

It runs the real command on phantoms with random weights, so it needs no download. Without a GPU it measures the CPU,
at a smaller size, and says so.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
import torch

from chestlab.datamodules.phantoms import write_ct_phantoms


def main() -> None:
    gpus = torch.cuda.device_count()
    size, batch, patients = (224, 64, 100 * gpus) if gpus else (64, 16, 10)
    print(f"{torch.cuda.get_device_name() if gpus else 'No GPU: CPU only'}, {size} pixels, batch {batch} a device")
    with tempfile.TemporaryDirectory() as scratch:
        data = write_ct_phantoms(Path(scratch, "data"), patients=patients, slices=10)
        for devices in sorted({1, max(gpus, 1)}):
            run = Path(scratch, f"run-{devices}")
            options = {"data": data, "out": run, "devices": devices, "data.image_size": size}
            options |= {"network.pretrained": "false", "data.cache": Path(scratch, "cache")}
            for stage in ("moco_target", "finetune"):
                options |= {f"stages.{stage}.epochs": 4, f"stages.{stage}.batch_size": batch}
            words = [f"--{key}={value}" for key, value in options.items()]
            subprocess.run(
                [sys.executable, "-m", "chestlab", "run", "tsrnet", *words], check=True, stdout=subprocess.DEVNULL
            )
            for stage in ("moco_target", "finetune"):
                epochs = pd.read_csv(run / "stages" / stage / "history.csv")
                rate = (epochs["step"].diff() * batch * devices / epochs["seconds"]).median()  # skips the warm-up epoch
                precision = json.loads((run / "stages" / stage / "done.json").read_text())["precision"]
                print(f"  {devices} devices, {stage}, {precision}: {rate:.0f} training images/s, validation included")


if __name__ == "__main__":
    main()
