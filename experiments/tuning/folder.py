"""The folder of a search: what identifies it, its trials, and the runs that are scored on the test set."""

import json
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from chestlab import __version__
from chestlab.errors import ChestlabError, bullet_list
from chestlab.experiments.hubs.names import SEARCH_RECORD, WINNER
from chestlab.experiments.store.folder import CHECKPOINT, RunFolder
from chestlab.ownership import LOCK, locked
from chestlab.storage import FORMAT, read_versioned_json, write_json

TEST_SET = "the test set"  # an entry of the identity


class Trial(BaseModel):
    """The contents of a trial.json.

    Attributes:
        number: Its number. Trial 0 has the recipe's own settings.
        values: The value of each setting of the space, by dotted key.
        state: Whether it has folds to come, has run them all, was given up as poor, or could not run.
        scores: The metric on each inner fold so far. It is None where it is undefined, as at a site with one class.
        cause: Why it failed.
        is_logged: Whether its result has gone to W&B.
    """

    format: int = FORMAT
    number: int
    values: dict[str, Any]
    state: Literal["running", "complete", "pruned", "failed"] = "running"
    scores: list[float | None] = []
    cause: str = ""
    is_logged: bool = False

    @property
    def score(self) -> float | None:
        """The mean of its defined scores."""
        defined = [score for score in self.scores if score is not None]
        return fmean(defined) if defined else None

    def minus(self, other: "Trial", folds: int | None = None) -> float | None:
        """Return by how much its scores exceed those of `other` on the first `folds`, or else on all that both have.

        Folds differ in how hard they are, so only such a difference can compare a pruned trial with a complete one.
        """
        pairs = zip(self.scores[:folds], other.scores, strict=False)
        differences = [ours - theirs for ours, theirs in pairs if ours is not None and theirs is not None]
        return fmean(differences) if differences else None


@dataclass(frozen=True)
class SearchFolder:
    """Reads and writes the folder of a search at `path`."""

    path: Path

    @property
    def best(self) -> RunFolder:
        """The run of the winner."""
        return RunFolder(self.path / WINNER)

    @property
    def defaults(self) -> RunFolder:
        """The run of the recipe's own settings. There is none if they win."""
        return RunFolder(self.path / "defaults")

    def trial(self, number: int) -> RunFolder:
        """Return the folder of the trial `number`, which holds a folder for each of its folds."""
        return RunFolder(self.path / "trials" / str(number))

    def record(self) -> dict[str, Any]:
        """Return the contents of search.json."""
        return read_versioned_json(self.path / SEARCH_RECORD)

    def amend(self, **changes: Any) -> None:
        """Write `changes` into search.json."""
        write_json(self.path / SEARCH_RECORD, self.record() | changes)

    def check(self, identity: Mapping[str, Any]) -> None:
        """Check that the folder is new or empty, or holds the search with this `identity`.

        Raises:
            ChestlabError: If it holds anything else.
        """
        if not (self.path / SEARCH_RECORD).is_file():
            present = {path.name for path in self.path.glob("*")} - {LOCK, f".{SEARCH_RECORD}.partial"}
            if present or self.path.is_file():
                raise ChestlabError(f"{self.path} exists and holds no search. Choose a new or empty folder as --out.")
            return
        before = self.record()["identity"]
        changes = [
            "the images, their labels or the test set have changed"
            if key == TEST_SET
            else f"{key} was {json.dumps(before.get(key))} and is now {json.dumps(identity.get(key))}"
            for key in {**before, **identity}
            # A setting that is newer than the search counts only if it is switched on.
            if before.get(key) != identity.get(key) and (key in before or identity[key])
        ]
        if changes:
            raise ChestlabError(
                f"{self.path} holds a different search:{bullet_list(changes[:10])}\n"
                f"Choose another --out. With --reuse {self.path} it takes over the stages that still match."
            )

    @contextmanager
    def claim(self, identity: Mapping[str, Any]) -> Iterator[None]:
        """Lock the folder for the duration of the block, and write search.json with `identity` if it is new.

        Raises:
            ChestlabError: If another process holds the lock, or the folder holds something else.
        """
        with locked(self.path):
            self.check(identity)
            if not (self.path / SEARCH_RECORD).is_file():
                record = {"format": FORMAT, "chestlab": __version__, "wandb_id": secrets.token_hex(5), "seconds": 0}
                write_json(self.path / SEARCH_RECORD, record | {"winner": None, "identity": identity})
            yield

    def trials(self) -> list[Trial]:
        """Return all trials that have begun, in their order.

        Raises:
            ChestlabError: If a trial.json is damaged.
        """
        trials = []
        for file in self.path.glob("trials/*/trial.json"):
            try:
                trials.append(Trial(**read_versioned_json(file)))
            except ValidationError as error:
                raise ChestlabError(f"{file} is damaged, or was not written by chestlab.") from error
        return sorted(trials, key=lambda trial: trial.number)

    def save(self, trial: Trial) -> None:
        """Write the trial.json of `trial`."""
        write_json(self.trial(trial.number) / "trial.json", trial.model_dump())

    def crown(self, number: int) -> None:
        """Record that the trial `number` wins. The run of an earlier winner moves to `earlier/`."""
        if (before := self.record()["winner"]) != number and self.best.path.exists():
            (self.path / "earlier").mkdir(exist_ok=True)
            self.best.path.rename(self.path / "earlier" / f"trial-{before}")
        self.amend(winner=number)

    def earlier_winners(self) -> list[Path]:
        """Return the runs of the trials that had won before the search was extended, and were scored."""
        return sorted(file.parent for file in self.path.glob("earlier/*/metrics.json"))


def free_space(fold: RunFolder) -> None:
    """Delete what the scored `fold` of a trial no longer needs: its checkpoints, and its copies of others' stages."""
    for stage in fold.path.glob("stages/*"):
        copies = stage.glob("*.safetensors") if fold.done(stage.name).get("reused") else []
        for file in [stage / CHECKPOINT, *copies]:
            file.unlink(missing_ok=True)
