"""A Lightning Trainer that runs on a `Cluster`."""

import io
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import TQDMProgressBar
from pytorch_lightning.loggers import Logger
from pytorch_lightning.plugins import CheckpointIO
from pytorch_lightning.plugins.environments import ClusterEnvironment
from pytorch_lightning.strategies import DDPStrategy

from chestlab.experiments.training.cluster import Cluster
from chestlab.experiments.training.pace import Pace
from chestlab.storage import write_file

# Lightning's advice that does not apply: batches need no workers, frozen layers are in eval mode on purpose, etc.
_MOOT_WARNINGS = (
    ".*does not have many workers",
    ".*smaller than the logging interval",
    r".*module\(s\) in eval mode",
    "GPU available but not used",
    ".*LeafSpec.* is deprecated",
    "The `srun` command is available",
)


def create_trainer(
    cluster: Cluster, folder: Path, callbacks: Sequence[Callback] = (), loggers: Sequence[Logger] = (), **options: Any
) -> Trainer:
    """`options` are the Trainer's."""
    on_cuda, show_bar = cluster.device.type == "cuda", sys.stdout.isatty()
    pace = Pace()
    return Trainer(
        accelerator=cluster.device.type,
        devices=[cluster.device.index] if on_cuda else 1,
        num_nodes=cluster.size,
        strategy=DDPStrategy(gradient_as_bucket_view=True) if cluster.size > 1 else "auto",
        plugins=[_Environment(cluster), _LeaderCheckpoints(cluster)],
        callbacks=[pace, *callbacks, *[_VanishingBar(pace)] * show_bar],
        logger=list(loggers) or False,
        log_every_n_steps=10,
        default_root_dir=folder,
        benchmark=on_cuda,
        num_sanity_val_steps=0,
        use_distributed_sampler=False,
        enable_progress_bar=show_bar,
        enable_model_summary=False,
        **options,
    )


@contextmanager
def quiet_lightning() -> Iterator[None]:
    loggers = {
        logging.getLogger(name): logging.getLogger(name).level for name in ("pytorch_lightning", "lightning_fabric")
    }
    with warnings.catch_warnings():
        for message in _MOOT_WARNINGS:
            warnings.filterwarnings("ignore", message)
        for logger in loggers:
            logger.setLevel(logging.WARNING)
        try:
            yield
        finally:
            for logger, level in loggers.items():
                logger.setLevel(level)


class _VanishingBar(TQDMProgressBar):
    """Makes way for the line that sums up each epoch."""

    def __init__(self, pace: Pace) -> None:
        super().__init__()
        self._pace = pace

    def get_metrics(self, trainer: Trainer, module: LightningModule) -> dict[str, Any]:
        shown: dict[str, Any] = {"loss": trainer.progress_bar_metrics.get("train/step_loss")}
        return shown if self._pace.data_wait is None else shown | {"data wait": f"{self._pace.data_wait:.0%}"}

    def init_train_tqdm(self) -> Any:
        bar = super().init_train_tqdm()
        bar.leave = False
        return bar

    def on_train_epoch_start(self, trainer: Trainer, *args: Any) -> None:
        super().on_train_epoch_start(trainer, *args)
        self.train_progress_bar.set_description(f"  epoch {trainer.current_epoch + 1}/{trainer.max_epochs}")

    def on_train_epoch_end(self, *args: Any) -> None:
        self.train_progress_bar.clear()


class _LeaderCheckpoints(CheckpointIO):
    """Written atomically, and read by the leader alone."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        buffer = io.BytesIO()  # torch.save would report a full disk as a cryptic RuntimeError
        torch.save(checkpoint, buffer)
        write_file(Path(path), buffer.getvalue())

    def load_checkpoint(self, path: Any, map_location: Any = None, weights_only: bool | None = None) -> dict[str, Any]:
        content = self._cluster.on_leader(Path(path).read_bytes)
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)

    def remove_checkpoint(self, path: Any) -> None:
        Path(path).unlink(missing_ok=True)


class _Environment(ClusterEnvironment):
    """Shows Lightning each process as a node with one device, which holds under any launcher and GPU binding.

    It also keeps Lightning's own launcher and its SLURM requeueing out of the way.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    @property
    def creates_processes_externally(self) -> bool:
        return True

    @property
    def main_address(self) -> str:
        return os.environ["MASTER_ADDR"]

    @property
    def main_port(self) -> int:
        return int(os.environ["MASTER_PORT"])

    @staticmethod
    def detect() -> bool:
        return True

    def world_size(self) -> int:
        return self._cluster.size

    def global_rank(self) -> int:
        return self._cluster.rank

    def node_rank(self) -> int:
        return self._cluster.rank

    def local_rank(self) -> int:
        return 0

    def set_world_size(self, size: int) -> None:
        pass

    def set_global_rank(self, rank: int) -> None:
        pass
