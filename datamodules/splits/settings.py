"""The settings of a split."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from chestlab.settings import Listed, Settings

MAX_FOLDS = 100


class Draw(Settings):
    """A fixed number of images per class. A fifth of `train` becomes the validation set."""

    train: int = Field(ge=5)
    test: PositiveInt

    @property
    def counts(self) -> dict[str, int]:
        """The number of images per class in `train`, `val` and `test`."""
        return {"train": self.train - self.train // 5, "val": self.train // 5, "test": self.test}


class SplitSettings(Settings):
    """How to divide a set into training, validation and test sets. By default it is one grouped holdout."""

    kind: Literal["grouped", "random"] = Field(
        default="grouped", description="A random split is the papers' protocol, and leaks patients"
    )
    val: float = Field(default=0.2, gt=0, lt=1, description="The share of each class for validation")
    test: float = Field(default=0.2, gt=0, lt=1, description="The share of each class for testing")
    use_given: bool = Field(default=True, description="Keep the split of the folders or the manifest")
    draw: Draw | None = Field(
        default=None, description="Fixed numbers per class, as `{train: 500, test: 100}`; a fifth of `train` validates"
    )
    folds: int | None = Field(default=None, ge=2, le=MAX_FOLDS, description="Train one of this many folds")
    leave_out: str | None = Field(default=None, description="Train one fold, which tests one value of this column")
    fold: NonNegativeInt = Field(default=0, description="Which fold to train, counted from 0")
    member: bool = Field(
        default=False, description="Set by `--folds` and `--leave-out`: the fold is one of a whole run"
    )
    nested: bool = Field(default=False, description="For tuning: leave the test set unused, and divide the rest again")
    seed: NonNegativeInt | None = Field(default=None, description="The seed of the split; by default the run's")
    test_seed: NonNegativeInt | None = Field(
        default=None,
        description="With `nested`: the seed of the test set to leave unused; by default the split's, and 0 in a study",
    )
    probe_sites: Annotated[list[str], Listed] | None = Field(
        default=None,
        description="For pretraining: the sites that only its probe sees; by default a small one, if any",
    )

    @model_validator(mode="after")
    def _is_possible(self) -> Self:
        if self.val + self.test >= 1:
            raise ValueError("val and test leave nothing to train on")
        if self.fold >= (self.folds or 1) and not self.leave_out:
            raise ValueError("fold counts from 0 and must be below folds")
        if self.leave_out and (self.folds or self.draw):
            raise ValueError("leave_out cannot be combined with folds or draw")
        return self

    @property
    def outer(self) -> "SplitSettings":
        """The split whose test set a nested one leaves unused."""
        seed = self.seed if self.test_seed is None else self.test_seed
        return SplitSettings(**self.model_dump(include={"kind", "val", "test", "use_given", "draw"}), seed=seed)

    @property
    def shares(self) -> dict[str, float]:
        """The relative sizes of `train`, `val` and `test`."""
        if self.draw and not self.nested:  # it is then the outer split that draws
            return dict(self.draw.counts)
        return {"train": 1 - self.val - self.test, "val": self.val, "test": self.test}
