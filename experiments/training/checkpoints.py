"""Writing a stage's checkpoint atomically and in the background, and only as often as costs little time."""

import io
import time
import zipfile
from concurrent.futures import Future, ThreadPoolExecutor
from copy import deepcopy
from pathlib import Path
from typing import Any, Self

import torch
from lightning_utilities import apply_to_collection
from pytorch_lightning import Trainer
from pytorch_lightning.plugins import CheckpointIO
from torch import Tensor

from chestlab.experiments.distributed.cluster import Cluster
from chestlab.experiments.store.folder import CHECKPOINT
from chestlab.storage import atomic_write
from chestlab.terminal import notify

_TRAINING_PER_WRITING = 20
_ALWAYS_CHEAP_BYTES = 20e6
_ASSUMED_BYTES_PER_SECOND = 150e6  # until a write has been timed
_IN_BACKGROUND = {"background": True}


class Checkpoints(CheckpointIO):
    """A `CheckpointIO` through which only the leader of `cluster` writes and reads.

    Use it as a context manager. If the block fails, it waits for the write that is in progress.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._writer = cluster, ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[float] | None = None  # gives the seconds that it took
        self._last_begun = time.perf_counter()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self._writer.shutdown(wait=error is not None)

    def save_if_due(self, trainer: Trainer, path: Path) -> None:
        """Save a checkpoint of `trainer` to `path` if one is due, as it always is after the last epoch.

        All ranks must call this at the end of an epoch.
        """
        is_last = trainer.should_stop or trainer.current_epoch + 1 == trainer.max_epochs
        if self._cluster.on_leader(lambda: self._is_due(trainer, is_last)):
            self._last_begun = time.perf_counter()
            trainer.save_checkpoint(path, weights_only=False, storage_options=_IN_BACKGROUND)  # with the optimizer

    def wait(self) -> None:
        """Wait for the write that is in progress, and raise any error that it raised."""
        if self._writing:
            self._writing.result()

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        """Write `checkpoint` to `path`. It is written in the background only when `save_if_due` asks for that."""
        if storage_options != _IN_BACKGROUND:  # a user's own callback expects its file at once
            _write(checkpoint, Path(path))
            return
        begun, snapshot = self._last_begun, _snapshot(checkpoint)

        def write() -> float:
            _write(snapshot, Path(path))
            return time.perf_counter() - begun

        self._writing = self._writer.submit(write)

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        """Read `path` on the leader, and return the checkpoint on every rank. It is always loaded as plain data."""
        content = self._cluster.on_leader(Path(path).read_bytes)
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)

    def remove_checkpoint(self, path: Any) -> None:
        """Delete the file `path`, if it exists."""
        Path(path).unlink(missing_ok=True)

    def _is_due(self, trainer: Trainer, is_last: bool) -> bool:
        """A checkpoint is due if it is small, or once training has run twenty times as long as writing one takes."""
        size = 4 * sum(one.nbytes for one in trainer.lightning_module.parameters())  # with moments and kept weights
        if is_last or size < _ALWAYS_CHEAP_BYTES:
            self.wait()
            return True
        if self._writing and not self._writing.done():
            return False
        cost = self._writing.result() if self._writing else size / _ASSUMED_BYTES_PER_SECOND
        return time.perf_counter() - self._last_begun >= _TRAINING_PER_WRITING * cost


def _snapshot(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A copy on the CPU, which the steps that follow cannot change."""
    tensors = list[Tensor]()
    apply_to_collection(checkpoint, Tensor, tensors.append)
    return deepcopy(checkpoint, {id(tensor): tensor.detach().to("cpu", copy=True) for tensor in tensors})


def _write(checkpoint: dict[str, Any], path: Path) -> None:
    with atomic_write(path) as file:
        try:
            torch.save(checkpoint, file)
        except RuntimeError as error:  # torch hides a full disk behind a failed check of its own
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def can_resume(stage: Path) -> bool:
    """Return whether the folder `stage` has an intact checkpoint. A damaged one causes a notice."""
    path = stage / CHECKPOINT
    if not path.is_file():
        return False
    try:
        with zipfile.ZipFile(path) as checkpoint:
            if checkpoint.testzip() is None:
                return True
    except zipfile.BadZipFile:
        pass
    notify(f"{path} is damaged, so the stage starts again.")
    return False
