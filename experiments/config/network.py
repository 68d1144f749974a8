"""The settings of a network, and where its initial weights come from."""

from pathlib import Path
from typing import Any

from pydantic import Field, field_validator

from chestlab.lightning_modules.networks.blueprint import Shape
from chestlab.lightning_modules.networks.tuning import Tuning


class NetworkSettings(Tuning, Shape):
    """The settings under `network`: the architecture, how it is tuned, and its initial weights."""

    pretrained: bool = Field(default=True, description="Download the published weights. If that fails, the run stops")
    checkpoint: Path | list[Path | None] | None = Field(
        default=None, description="A file of weights for the first backbone, one for each, or an earlier run"
    )

    @field_validator("checkpoint", mode="before")
    @classmethod
    def _several(cls, value: Any) -> Any:
        if isinstance(value, str) and "," in value and not Path(value).expanduser().exists():
            names = [part.strip() for part in value.strip("[]").split(",")]
            return [None if name in ("", "null") else name for name in names]
        return value

    @property
    def names(self) -> list[str]:
        """The name of each backbone."""
        return [str(backbone) for backbone in self.backbones]

    @property
    def checkpoints(self) -> list[Path | None]:
        """The checkpoint of each backbone, or None where it has none. A run folder applies to all backbones."""
        given = self.checkpoint if isinstance(self.checkpoint, list) else [self.checkpoint]
        serves_all = isinstance(self.checkpoint, Path) and self.checkpoint.is_dir()
        return (given + [given[0] if serves_all else None] * len(self.backbones))[: len(self.backbones)]
