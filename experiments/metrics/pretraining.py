"""The results of a pretraining run."""

from pathlib import Path
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, ValidationError

from chestlab.errors import ChestlabError
from chestlab.storage import FORMAT, read_versioned_json, write_json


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


class PretrainingResults(BaseModel):
    """The metrics.json of a pretraining run. docs/reference/files.md describes it."""

    model_config = ConfigDict(frozen=True)

    format: int = FORMAT
    recipe: str
    split_description: str
    synthetic: bool
    trained_on: dict[str, int]  # images, by site
    probe_sites: list[str]  # the held-out sites, which were not trained on
    probe: dict[str, ProbeScore]
    test: dict[str, TaskScore]  # by task
    notices: list[str]

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read the metrics.json at `path`.

        Raises:
            ChestlabError: If it is not that of a pretraining run.
        """
        try:
            return cls(**read_versioned_json(path))
        except ValidationError as error:
            raise ChestlabError(f"{path} is damaged, or was not written by chestlab.") from error

    def write(self, path: Path) -> None:
        """Write the results to `path` as JSON."""
        write_json(path, self.model_dump(mode="json"))
