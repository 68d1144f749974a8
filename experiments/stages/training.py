"""The base classes of the stages that train a network in a Lightning Trainer."""

from collections.abc import Iterable
from contextlib import nullcontext
from copy import deepcopy
from typing import Annotated, Any

import numpy as np
import torch
from pydantic import Field, PositiveFloat, PositiveInt
from pytorch_lightning import Callback, LightningDataModule, LightningModule
from pytorch_lightning.utilities.exceptions import SIGTERMException
from torch import nn

from chestlab.component import Component
from chestlab.datamodules import ImageDataModule, LunaDataModule
from chestlab.datamodules.loading.augment import Augmentation
from chestlab.datamodules.loading.batches import SAMPLED_SLICES, check_batch_fits
from chestlab.errors import ChestlabError
from chestlab.experiments.config.durations import Duration
from chestlab.experiments.config.schema import RunConfig
from chestlab.experiments.model.features import FeatureStore
from chestlab.experiments.stages.context import Context
from chestlab.experiments.stages.stage import Stage
from chestlab.experiments.stages.step import Step
from chestlab.experiments.stages.through_lungs import view_of
from chestlab.experiments.stages.weights import starting_network
from chestlab.experiments.store.folder import CHECKPOINT, WEIGHTS
from chestlab.experiments.training.callbacks import (
    DieOnSigterm,
    EpochRecord,
    Reseed,
    StopOnNonFiniteLoss,
    TimeLimit,
    ValidateEvery,
)
from chestlab.experiments.training.checkpoints import Checkpoints, can_resume
from chestlab.experiments.training.determinism import deterministic_kernels
from chestlab.experiments.training.keeping import Keeper
from chestlab.experiments.training.probe import SiteProbe
from chestlab.experiments.training.trainer import create_trainer, quiet_lightning
from chestlab.lightning_modules import Network, Optimization
from chestlab.lightning_modules.networks.cpu_kernels import unfused_attention
from chestlab.lightning_modules.networks.transfer import save_weights
from chestlab.lightning_modules.networks.tuning import tuned
from chestlab.lightning_modules.restorable import RestorableModule
from chestlab.settings import Listed
from chestlab.terminal import say

MAX_EPOCHS = 1_000_000


class FittingStage(Stage):
    """A stage that trains any network, with checkpoints. Subclasses provide the network, module and data."""

    epochs: PositiveInt = Field(default=50, le=MAX_EPOCHS, description="Passes over the training images")
    batch_size: int = Field(default=32, ge=2, description="The batch size on each device")
    optimizer: Optimization = Optimization()
    accumulate_grad_batches: PositiveInt | None = Field(default=None, description="Batches for each optimizer step")
    gradient_clip_val: PositiveFloat | None = Field(default=None, description="The largest norm of the gradients")
    max_time: Duration | None = Field(
        default=None, description="End the stage after this long: seconds, `90min`, `2h` or `[DD:]HH:MM:SS`"
    )
    callbacks: Annotated[list[Component], Listed] = Field(
        default=[], description="Your own Lightning callbacks, for this stage"
    )

    def network_to_train(self, step: Step, context: Context) -> nn.Module:
        """Return the network that `step` trains, with its initial weights."""
        raise NotImplementedError

    def module(self, step: Step, network: Any, optimization: Optimization) -> LightningModule:
        """Return the LightningModule that trains `network` in `step`, with the settings in `optimization`."""
        raise NotImplementedError

    def data(self, step: Step, context: Context) -> LightningDataModule:
        """Return the DataModule that serves the images of `step`."""
        raise NotImplementedError

    def conclude(self, network: Any, data: Any) -> dict[str, Any]:
        """Finish the trained `network` with `data` before rank 0 saves it, and return values for done.json."""
        return {}

    def watchers(self, step: Step, network: Any, context: Context) -> list[Callback]:
        """Return callbacks that log further metrics of `network` while `step` trains it."""
        return []

    def keeper(self, step: Step) -> Keeper:
        """Return the object that decides which epoch's weights `step` keeps."""
        return Keeper("last", self.epochs)

    def epochs_between_validations(self, step: Step) -> int:
        """Return how often `step` validates, in epochs."""
        return 1

    def key_parts(self, step: Step, precision: str) -> dict[str, Any]:
        shared = {"callbacks": [one.model_dump() for one in step.config.callbacks]} if step.config.callbacks else {}
        kernels = {"deterministic": True} if step.config.hardware.deterministic else {}
        return {"hardware": [step.config.hardware.devices, precision], **shared, **kernels}

    def check_data(self, step: Step) -> None:
        self._own_callbacks(step)

    def run(self, step: Step, context: Context) -> dict[str, Any]:
        """Train from the stage's checkpoint if it has one, and leave the network's weights in its folder."""
        cluster, folder = context.cluster, context.folder.stage(step.name)
        accumulated = self.accumulate_grad_batches or 1
        total_batch = self.batch_size * cluster.size * accumulated
        optimization = self.optimizer.scaled_to(total_batch)
        resumes = cluster.on_leader(lambda: can_resume(folder))
        say(
            f"  {len(step.parts['train'])} {step.parts['train'].level}s, effective batch size {total_batch}, "
            f"learning rate {optimization.lr:.3g}, {step.precision} on {cluster.size} x {cluster.device.type}"
            f"{', resuming' if resumes else ''}"
        )

        network, data = self.network_to_train(step, context), self.data(step, context)
        keeper, checkpoints = self.keeper(step), Checkpoints(cluster)
        record = EpochRecord(folder, checkpoints)
        callbacks = [Reseed(step.seed), DieOnSigterm(), StopOnNonFiniteLoss(step.name, cluster), *keeper.callbacks]
        if (apart := self.epochs_between_validations(step)) > 1:
            callbacks.append(ValidateEvery(apart))
        if self.max_time:
            callbacks.append(TimeLimit(self.max_time))
        kernels = deterministic_kernels() if step.config.hardware.deterministic else nullcontext()
        is_bfloat16_on_cpu = cluster.device.type == "cpu" and step.precision == "bf16-mixed"
        attention = unfused_attention(network) if is_bfloat16_on_cpu else nullcontext()
        with quiet_lightning(), checkpoints, kernels, attention:
            trainer = create_trainer(
                cluster,
                folder,
                callbacks=[*callbacks, *self.watchers(step, network, context), *self._own_callbacks(step), record],
                loggers=context.tracker.loggers(step.name),
                checkpoints=checkpoints,
                max_epochs=self.epochs,
                precision=step.precision,
                accumulate_grad_batches=accumulated,
                gradient_clip_val=self.gradient_clip_val,
            )
            with tuned(network, step.network):
                module = self.module(step, network, optimization).to(memory_format=torch.channels_last)
                self._compile(module, step)
                try:
                    trainer.fit(module, datamodule=data, ckpt_path=folder / CHECKPOINT if resumes else None)
                except SIGTERMException:  # it came before DieOnSigterm took over, and would exit with 0
                    raise SystemExit(143) from None
            concluded = cluster.on_leader(lambda: self.conclude(network, data))
            cluster.on_leader(lambda: save_weights(folder / WEIGHTS, network))
        context.under_way.append(checkpoints.wait)
        if (last_epoch := len(record.rows)) < self.epochs:
            say(f"  Stopped early, in epoch {last_epoch} of {self.epochs}.")
        facts = {"effective_batch_size": total_batch, "effective_lr": optimization.lr, "precision": step.precision}
        return facts | keeper.facts(last_epoch) | concluded

    def _compile(self, module: LightningModule, step: Step) -> None:
        wanted = step.config.hardware.compile
        if wanted and isinstance(module, RestorableModule):
            torch.compiler.reset()  # torch stops compiling a function after eight versions, and each fold adds one
            # A replay overwrites the gradients of the one before, so they cannot be accumulated.
            replays = wanted == "cuda-graphs" and (self.accumulate_grad_batches or 1) == 1
            module.compile_step(mode="reduce-overhead" if replays else None)

    def _own_callbacks(self, step: Step) -> list[Callback]:
        return [component.build(must_be=Callback) for component in [*step.config.callbacks, *self.callbacks]]


class TrainingStage(FittingStage):
    """A stage that trains the network of the run's settings on the step's images."""

    sampled_slices: PositiveInt | None = Field(
        default=None,
        le=1024,
        description="Slices sampled from each scan in a batch; by default 16. A batch has `batch_size` / 4 scans",
    )
    augment: Augmentation = Augmentation()
    network: dict[str, Any] = Field(default={}, description="Changes to `network` for this stage")

    leaves_network = True

    def check(self, step: Step, network: Network) -> None:
        try:
            check_batch_fits(len(step.parts["train"]), self.batch_size, step.config.hardware.devices)
        except ChestlabError as error:
            option = f"--stages.{step.name.split('.')[0]}.batch_size"
            raise ChestlabError(f"Stage {step.name}: {error} The option is {option}.") from None
        with tuned(network, step.network):  # it refuses a backbone that does not support the settings
            pass

    def network_to_train(self, step: Step, context: Context) -> nn.Module:
        return starting_network(step, context, with_output=self.learns_labels)

    def watchers(self, step: Step, network: Network, context: Context) -> list[Callback]:
        if (images := step.probe) is None:
            return []
        view, pooling = view_of(step, context), step.config.network.model_dump(include={"spread", "ignore_black"})

        def features() -> np.ndarray:
            frozen = Network(deepcopy(list(network.backbones)), 0, **pooling)  # type: ignore[arg-type]
            return FeatureStore(context.cluster).features(frozen, False, images, view)

        return [SiteProbe(images.rows, features)]

    def data(self, step: Step, context: Context) -> LightningDataModule:
        return (ImageDataModule if step.parts["train"].classes else LunaDataModule).from_parts(
            step.parts,
            step.classes,
            batch_size=self.batch_size,
            val_batch_size=3 * self.batch_size,  # fits in memory, as validation stores no activations
            augmentation=self.augment,
            balance=step.config.balance and self.learns_labels,
            balance_sites=step.balances_sites,
            seed=step.seed,
            sampled_slices=self.sampled_slices or SAMPLED_SLICES,
        )


def refuse_unused_tuning(config: RunConfig, steps: Iterable[Step]) -> None:
    """Raise ChestlabError if `config` says how to tune the backbones, and none of `steps` trains them."""
    trains = any(isinstance(step.stage, TrainingStage) and not step.network.frozen for step in steps)
    if config.network.tuning and not trains:
        raise ChestlabError(
            f"network.{next(iter(config.network.tuning))} is set, but no stage of this run trains the backbones. "
            "Leave it out, or train them: without network.frozen, and with a stage such as "
            "--stages.finetune.kind classifier."
        )
