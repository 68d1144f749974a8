"""What `Classifier` and `MoCo` share: their optimizer, and checkpoints that rebuild them from plain data."""

from collections.abc import Callable, Iterable
from typing import Any, Self

from pytorch_lightning import LightningModule
from pytorch_lightning.utilities.types import OptimizerLRScheduler
from torch import nn
from torch.optim import Optimizer

from chestlab.component import reading_stored
from chestlab.errors import ChestlabError
from chestlab.lightning_modules.networks.blueprint import Blueprint
from chestlab.lightning_modules.networks.renaming import with_current_names
from chestlab.lightning_modules.optimization import Optimization
from chestlab.terminal import notify

OptimizerMaker = Callable[[Iterable[nn.Parameter]], Optimizer]
SchedulerMaker = Callable[[Optimizer], Any]

NOT_SAVED = "not saved"  # in `hparams`, for an argument that is code


class RestorableModule(LightningModule):
    def __init__(
        self,
        optimization: Optimization | dict[str, Any],
        optimizer: OptimizerMaker | str | None,
        lr_scheduler: SchedulerMaker | str | None,
    ) -> None:
        super().__init__()
        if lr_scheduler and not optimizer:
            raise ChestlabError("lr_scheduler needs an optimizer. Without one, `optimization` sets both.")
        self.optimization = Optimization.model_validate(optimization)
        self._optimizer, self._lr_scheduler = optimizer, lr_scheduler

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
        """Nothing is downloaded. A user's class that the checkpoint names is imported only with `trust`."""
        with reading_stored(checkpoint_path, trust):
            return super().load_from_checkpoint(checkpoint_path, map_location, weights_only=weights_only, **options)

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        stored = checkpoint["state_dict"]
        current = with_current_names(self, stored)
        if current.keys() == stored.keys():
            return
        checkpoint["state_dict"] = current
        # An optimizer knows its weights by their order, which changes with their names.
        if self._trainer and checkpoint.get("optimizer_states"):
            checkpoint["optimizer_states"] = []
            notify("An upgrade has renamed the backbone's weights. They are kept, and the optimizer's moments restart.")

    def configure_optimizers(self) -> OptimizerLRScheduler:
        if self._optimizer is None:
            return self.optimization.configure(self)
        optimizer = given("optimizer", self._optimizer)(weight for weight in self.parameters() if weight.requires_grad)
        if self._lr_scheduler is None:
            return optimizer
        return {"optimizer": optimizer, "lr_scheduler": given("lr_scheduler", self._lr_scheduler)(optimizer)}

    def _save_hparams(self, **plain: Any) -> None:
        """Only plain data, so that every checkpoint loads with `weights_only`."""
        code = {"optimizer": self._optimizer and NOT_SAVED, "lr_scheduler": self._lr_scheduler and NOT_SAVED}
        self._set_hparams({**plain, "optimization": self.optimization.model_dump(mode="json"), **code})
        self._hparams_initial = dict(self.hparams)


def describe(module: nn.Module) -> dict[str, Any] | str:
    blueprint = Blueprint.of(module)
    return blueprint.model_dump(mode="json") if blueprint else NOT_SAVED


def given(name: str, argument: Any) -> Any:
    if isinstance(argument, str):
        raise ChestlabError(f"A checkpoint cannot hold your own {name}. Pass it to load_from_checkpoint as {name}=...")
    return argument
