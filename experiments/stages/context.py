"""What a step may use while it runs."""

from dataclasses import dataclass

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
