"""The commands that made the stored runs, by their `--out` folders."""

_SMOKE = "--profile smoke --hardware.precision 32-true"

RUNS = {
    "segmenter": f"run lungs --data masked {_SMOKE}",
    "folds": f"run robust --data films --mask-data segmenter --folds 2 {_SMOKE}",
    "findings": f"run finetune --data chart/list.csv {_SMOKE}",
    "scans": f"run tsrnet --data volumes {_SMOKE}",
}
ADAPTATIONS = {
    "adapted": "adapt folds --data new-site",
    "adapted-without-labels": "adapt folds --data new-site --ignore-labels",
}
PREDICTED_ON = dict.fromkeys([*RUNS, *ADAPTATIONS], "new-site") | {"scans": "volumes"}
