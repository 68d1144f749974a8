"""What chestlab's LightningModules share: their optimizer, and checkpoints that rebuild them from plain data."""

from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from pytorch_lightning import LightningModule
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import nn
from torch.optim import Optimizer

from chestlab.component import reading_stored
from chestlab.errors import ChestlabError
from chestlab.lightning_modules.networks.backbones import Backbone
from chestlab.lightning_modules.networks.blueprint import Blueprint
from chestlab.lightning_modules.networks.network import Network
from chestlab.lightning_modules.networks.renaming import with_current_names
from chestlab.lightning_modules.networks.tuning import Tuning, start_tuning
from chestlab.lightning_modules.optimization import Optimization
from chestlab.terminal import notify

OptimizerMaker = Callable[[Iterable[nn.Parameter]], Optimizer]
SchedulerMaker = Callable[[Optimizer], Any]

_OWN_MAKERS = "own_optimizer_arguments"  # the entry of a checkpoint that names those which it could not hold


class RestorableModule(LightningModule):
    """A LightningModule whose checkpoints hold only tensors and plain data, so that they load with `weights_only`.

    A subclass passes its arguments to `save_arguments` as plain data, and its constructor accepts that form too.
    An argument that is the user's own code is saved as None, and must be passed to `load_from_checkpoint` again.

    Args:
        optimization: The optimizer and its schedule, or their settings as a dict.
        optimizer: A function from the trainable parameters to an optimizer. It replaces `optimization`.
        lr_scheduler: A function from that optimizer to a scheduler.

    Raises:
        ChestlabError: If `lr_scheduler` is given without `optimizer`.
    """

    def __init__(
        self,
        optimization: Optimization | dict[str, Any],
        optimizer: OptimizerMaker | None = None,
        lr_scheduler: SchedulerMaker | None = None,
    ) -> None:
        super().__init__()
        if lr_scheduler and not optimizer:
            raise ChestlabError("lr_scheduler needs an optimizer. Without one, `optimization` sets both.")
        self.optimization = Optimization.model_validate(optimization)
        # An entry is not callable if the module was loaded from a checkpoint that could not hold it.
        makers = {"optimizer": optimizer, "lr_scheduler": lr_scheduler}
        self._own_makers: dict[str, Any] = {name: maker for name, maker in makers.items() if maker}
        self._makers_of_checkpoint: list[str] = []
        self._has_dropped_optimizer_state = False

    def compile_step(self, **options: Any) -> None:
        """Compile all that a training step computes, from the images to the loss, as one graph.

        Logging stays outside, as it would break the graph. Validation is not compiled, so its last and smaller batch
        causes no recompilation.

        Args:
            **options: Arguments of `torch.compile`, such as `mode="reduce-overhead"` for CUDA graphs.
        """
        self._train_on = torch.compile(self._train_on, **options)  # type: ignore[method-assign]

    def _train_on(self, batch: Any) -> Any:
        """The tensor operations of `training_step`. They must not log, or read a value from the device."""
        raise NotImplementedError

    def save_arguments(self, **plain: Any) -> None:
        """Make `hparams` of the constructor's arguments, which are given as plain data, and of `optimization`."""
        self.save_hyperparameters({**plain, "optimization": self.optimization.model_dump(mode="json")})

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls,
        checkpoint_path: Any,
        map_location: Any = None,
        *,
        trust: bool = False,
        weights_only: bool = True,
        **options: Any,
    ) -> Self:
        """Rebuild the module from a checkpoint, without downloading anything.

        Args:
            checkpoint_path: A path, URL or open file.
            map_location: Where to put the tensors, as in `torch.load`.
            trust: Whether a user's class that the checkpoint names may be imported.
            weights_only: As in `torch.load`.
            **options: Arguments of the constructor, which replace the saved ones.

        Returns:
            The module with the checkpoint's weights. If it was trained with your own loss, optimizer or scheduler,
            it can predict and be tested, but refuses to train unless they are among `options`.

        Raises:
            ChestlabError: If the network is your own and is not among `options`, or if a class needs `trust`.
        """
        with reading_stored(checkpoint_path, trust):
            module = super().load_from_checkpoint(checkpoint_path, map_location, weights_only=weights_only, **options)
        module._own_makers |= {name: None for name in module._makers_of_checkpoint if name not in options}
        module._has_dropped_optimizer_state = False  # only a Trainer that resumes would have used it
        return module

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[_OWN_MAKERS] = list(self._own_makers)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        self._makers_of_checkpoint = checkpoint.get(_OWN_MAKERS, [])
        stored = checkpoint["state_dict"]
        current = with_current_names(self, stored)
        if current.keys() == stored.keys():
            return
        checkpoint["state_dict"] = current
        # An optimizer knows its weights by their order, which changes with their names.
        self._has_dropped_optimizer_state = bool(checkpoint.get("optimizer_states"))
        checkpoint["optimizer_states"] = []

    def configure_optimizers(self) -> OptimizerLRScheduler:
        if self._has_dropped_optimizer_state:
            notify("An upgrade has renamed the backbone's weights. They are kept, and the optimizer's moments restart.")
        if not self._own_makers:
            return self.optimization.configure(self)
        makers = {name: given(name, maker) for name, maker in self._own_makers.items()}
        optimizer = makers["optimizer"](weight for weight in self.parameters() if weight.requires_grad)
        if "lr_scheduler" not in makers:
            return optimizer
        return {"optimizer": optimizer, "lr_scheduler": makers["lr_scheduler"](optimizer)}


def describe(module: nn.Module) -> dict[str, Any] | None:
    """Return a `Network` or a backbone as plain data for `rebuild`, or None if it contains the user's own modules."""
    blueprint = Blueprint.of(module)
    if blueprint is None:
        return None
    tuning = next(part.tuning for part in module.modules() if isinstance(part, Backbone))
    return blueprint.model_dump(mode="json") | tuning


def rebuild(description: dict[str, Any]) -> Network:
    """Return the network that `describe` described, with random weights and with any adapters that it had."""
    tuning = {name: value for name, value in description.items() if name in Tuning.model_fields}
    network = Blueprint(**{name: value for name, value in description.items() if name not in tuning}).network()
    start_tuning(network, Tuning(**tuning))
    return network


def given(name: str, argument: Any) -> Any:
    """Return `argument`, which should be a module or a function.

    Raises:
        ChestlabError: If it is what a checkpoint has in its place. The message asks for it by `name`.
    """
    if not callable(argument):
        raise ChestlabError(f"A checkpoint cannot hold your own {name}. Pass it to load_from_checkpoint as {name}=...")
    return argument
