"""The results of a pretraining run."""

from typing import Literal

from pydantic import BaseModel

from chestlab.experiments.metrics.plain_results import PlainResults


class TaskScore(BaseModel):
    """The score of one task on its own set's test images. An undefined score is None, and so is its 95% interval."""

    n: int
    metric: Literal["auc", "mae"]
    value: float | None
    interval: tuple[float, float] | None


class ProbeScore(BaseModel):
    """A mean AUC of the linear probe, before and after pretraining."""

    before: float
    after: float


class PretrainingResults(PlainResults):
    """The metrics.json of a pretraining run. docs/reference/files.md describes it."""

    trained_on: dict[str, int]  # images, by site
    probe_sites: list[str]  # the held-out sites, which were not trained on
    probe: dict[str, ProbeScore]
    test: dict[str, TaskScore]  # by task
    notices: list[str]
