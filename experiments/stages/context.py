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
    """What every step gets when it runs.

    Attributes:
        folder: The run folder.
        cluster: The ranks that work on the run.
        tracker: Provides the loggers.
        features: Computes the features of images, and caches them.
        under_way: Functions that wait for the background writes of finished steps.
    """

    folder: RunFolder
    cluster: Cluster
    tracker: "Tracker"
    features: FeatureStore
    under_way: list[Callable[[], None]] = field(default_factory=list)
