"""What a step may use while it runs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from chestlab.experiments.distributed.cluster import Cluster
from chestlab.experiments.model.features import FeatureStore
from chestlab.experiments.store.folder import RunFolder

if TYPE_CHECKING:
    from chestlab.experiments.reporting.tracking import Tracker


@dataclass(frozen=True)
class Context:
    folder: RunFolder
    cluster: Cluster
    tracker: "Tracker"
    features: FeatureStore
    under_way: list[Callable[[], None]] = field(default_factory=list)  # waits for what a finished step still writes
