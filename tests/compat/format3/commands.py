"""The commands that made the stored runs, by their `--out` folders."""

_SMOKE = "--profile smoke --hardware.precision 32-true"

RUNS = {
    "segmenter": f"run lungs --data masked {_SMOKE}",
    "folds": f"run robust --data films --mask-data segmenter --folds 2 {_SMOKE}",
    "findings": f"run finetune --data chart/list.csv {_SMOKE}",
    "scans": f"run tsrnet --data volumes {_SMOKE}",
}
# Stored under transformers 5.0.0. 0.3.0 ignored the blocks of the first, and the normalisation of the second.
_OF_TRANSFORMERS = f"--data few --network.backbones transformers:vit --network.pretrained true {_SMOKE}"
WITH_TRANSFORMERS = {
    "blocks": f"run finetune {_OF_TRANSFORMERS} --network.blocks 1,2",
    "checkpoint": f"run probe {_OF_TRANSFORMERS} --network.checkpoint vit/model.safetensors",
    "plain": f"run finetune {_OF_TRANSFORMERS}",
}
ADAPTATIONS = {
    "adapted": "adapt folds --data new-site",
    "adapted-without-labels": "adapt folds --data new-site --ignore-labels",
}
PREDICTED_ON = dict.fromkeys([*RUNS, *ADAPTATIONS], "new-site") | {"scans": "volumes"}
PREDICTED_ON |= dict.fromkeys(WITH_TRANSFORMERS, "few")
