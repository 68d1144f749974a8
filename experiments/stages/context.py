"""What a step may use while it runs."""

from dataclasses import dataclass

from chestlab.experiments.cluster import Cluster
from chestlab.experiments.run_folder import RunFolder
from chestlab.experiments.tracking import Tracker


@dataclass(frozen=True)
class Context:
    folder: RunFolder
    cluster: Cluster
    tracker: Tracker
