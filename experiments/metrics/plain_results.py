"""What the metrics.json of a segmenter and that of a pretrained backbone have in common."""

from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, ValidationError

from chestlab.errors import ChestlabError
from chestlab.storage import FORMAT, read_versioned_json, write_json


class PlainResults(BaseModel):
    """Results that are stored field by field, with nothing derived from them."""

    model_config = ConfigDict(frozen=True)

    format: int = FORMAT
    recipe: str
    split_description: str
    synthetic: bool

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read the metrics.json at `path`.

        Raises:
            ChestlabError: If it is damaged, or holds another kind of results.
        """
        try:
            return cls(**read_versioned_json(path))
        except ValidationError as error:
            raise ChestlabError(f"{path} is damaged, or was not written by chestlab.") from error

    def write(self, path: Path) -> None:
        """Write the results to `path` as JSON."""
        write_json(path, self.model_dump(mode="json"))
