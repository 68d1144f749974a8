"""What a step may use while it runs."""

from collections.abc import Callable
from dataclasses import dataclass, field

from chestlab.experiments.inference.features import FeatureStore
from chestlab.experiments.reporting.tracking import Tracker
from chestlab.experiments.run.folder import RunFolder
from chestlab.experiments.training.cluster import Cluster


@dataclass(frozen=True)
class Context:
    folder: RunFolder
    cluster: Cluster
    tracker: Tracker
    features: FeatureStore
    under_way: list[Callable[[], None]] = field(default_factory=list)  # waits for what a finished step still writes
