"""The commands of chestlab as Python functions with typed results.

Each function imports what it needs when it is called, so that `import chestlab` and `--help` stay fast.
"""

from chestlab.experiments.api.data import audit, download
from chestlab.experiments.api.models import adapt, compare, evaluate
from chestlab.experiments.api.results import PretrainingResult, RunResult, SegmenterResult
from chestlab.experiments.api.training import run, study, tune

__all__ = [
    "PretrainingResult",
    "RunResult",
    "SegmenterResult",
    "adapt",
    "audit",
    "compare",
    "download",
    "evaluate",
    "run",
    "study",
    "tune",
]
