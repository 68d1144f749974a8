"""The demo, which runs every stage of three recipes on synthetic images and downloads nothing."""

from pathlib import Path
from typing import Any

from chestlab.datamodules.phantoms import write_ct_phantoms, write_xray_phantoms
from chestlab.datamodules.samples import SYNTHETIC_MARKER
from chestlab.errors import ChestlabError
from chestlab.experiments.config.nesting import nest
from chestlab.experiments.config.recipes import load_config
from chestlab.experiments.distributed.cluster import Cluster, choose_device
from chestlab.experiments.run.runner import run
from chestlab.terminal import say


def run_demo(out: Path) -> None:
    """Generate synthetic images in `out`, and train `tsrnet`, `hierarchical` and `robust` on them.

    Raises:
        ChestlabError: If `out` holds a run or data that is not from a demo.
    """
    data = out / "phantoms"
    if any((out / name).exists() for name in ("run.json", "phantoms")) and not (data / SYNTHETIC_MARKER).is_file():
        raise ChestlabError(f"{out} holds something other than a demo. Choose another --out.")
    say("Drawing synthetic chests. The figures below show that the software works, and nothing about real scans.")
    data.mkdir(parents=True, exist_ok=True)
    (data / SYNTHETIC_MARKER).touch()
    shared, ct = {"profile": "smoke", "data.image_size": 64}, write_ct_phantoms(data / "ct", patients=50, seed=0)
    recipes: dict[str, dict[str, Any]] = {
        "tsrnet": {
            "data.path": ct,
            "data.unlabeled": write_ct_phantoms(data / "ct-unlabeled", patients=40, classes=["any"], seed=1),
            "data.pretrain": write_ct_phantoms(data / "ct-second-set", patients=20, seed=2),
            "stages.moco_unlabeled.epochs": 2,
            "stages.moco_target.epochs": 2,
            "stages.pretrain.epochs": 2,
            "stages.finetune.epochs": 10,
            "stages.finetune.batch_size": 16,
        },
        "hierarchical": {
            "data.path": write_xray_phantoms(data / "xray", patients=100),
            "stages.finetune.epochs": 12,
            "stages.finetune.batch_size": 16,
        },
        "robust": {"data.path": ct},
    }
    for recipe, settings in recipes.items():
        say("")
        run(load_config(recipe, nest(shared | settings)), Cluster(choose_device()), out / recipe)
