"""A Lightning Trainer that runs on a `Cluster`."""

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
from pytorch_lightning.plugins.environments import ClusterEnvironment
from pytorch_lightning.strategies import DDPStrategy
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from chestlab.experiments.distributed.cluster import Cluster
from chestlab.experiments.training.callbacks import STEP_LOSS
from chestlab.experiments.training.checkpoints import Checkpoints
from chestlab.experiments.training.pace import Pace, is_logging_step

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
    cluster: Cluster,
    folder: Path,
    callbacks: Sequence[Callback] = (),
    loggers: Sequence[Logger] = (),
    checkpoints: Checkpoints | None = None,
    **options: Any,
) -> Trainer:
    """Return a Trainer that runs on the ranks that have already been started.

    Args:
        cluster: The ranks and this rank's device.
        folder: The Trainer's root folder.
        callbacks: Callbacks besides those for throughput and the progress bar.
        loggers: The Lightning loggers.
        checkpoints: Writes and reads checkpoints. By default a new one is made.
        **options: Further arguments of `Trainer`.
    """
    on_cuda, show_bar = cluster.device.type == "cuda", sys.stdout.isatty()
    pace = Pace()
    bar = [_VanishingBar(pace)] if show_bar else []
    trainer = Trainer(
        accelerator=cluster.device.type,
        devices=[cluster.device.index] if on_cuda else 1,
        num_nodes=cluster.size,
        strategy=_DDPOnOneStream() if cluster.size > 1 else "auto",
        plugins=[_Environment(cluster), checkpoints or Checkpoints(cluster)],
        callbacks=[pace, *callbacks, *bar],
        logger=list(loggers) or False,
        log_every_n_steps=10,
        default_root_dir=folder,
        benchmark=on_cuda and not torch.are_deterministic_algorithms_enabled(),
        num_sanity_val_steps=0,
        use_distributed_sampler=False,
        enable_progress_bar=show_bar,
        enable_model_summary=False,
        **options,
    )
    # Before each step Lightning would broadcast whether SIGTERM came, and wait for the GPU to read the answer.
    # `DieOnSigterm` makes that needless, and Lightning has no setting for it.
    trainer.fit_loop.epoch_loop._broadcast_sigterm_tensor = lambda: None  # type: ignore[method-assign]
    return trainer


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Within the block, hide Lightning's info messages and those of its warnings that do not apply to chestlab."""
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
    """A progress bar that is cleared after each epoch, to make room for the epoch's summary line."""

    def __init__(self, pace: Pace) -> None:
        super().__init__()
        self._pace, self._shown = pace, dict[str, Any]()

    def get_metrics(self, trainer: Trainer, module: LightningModule) -> dict[str, Any]:
        if is_logging_step(trainer) and STEP_LOSS in trainer.callback_metrics:
            self._shown = {
                "loss": float(trainer.callback_metrics[STEP_LOSS]),
                "data wait": f"{self._pace.data_wait or 0:.0%}",
            }
        return self._shown

    def init_train_tqdm(self) -> Any:
        bar = super().init_train_tqdm()
        bar.leave = False
        return bar

    def on_train_epoch_start(self, trainer: Trainer, *args: Any) -> None:
        super().on_train_epoch_start(trainer, *args)
        self.train_progress_bar.set_description(f"  epoch {trainer.current_epoch + 1}/{trainer.max_epochs}")

    def on_train_epoch_end(self, *args: Any) -> None:
        self.train_progress_bar.clear()


class _DDPOnOneStream(DDPStrategy):
    """Lightning wraps the model on a side stream, for CUDA graphs. Each backward pass then syncs with it, and warns."""

    def _setup_model(self, model: nn.Module) -> DistributedDataParallel:
        return DistributedDataParallel(model, device_ids=self.determine_ddp_device_ids(), gradient_as_bucket_view=True)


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
