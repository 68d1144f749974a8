"""The reasons to doubt a result, ranked, so that a summary can give the gravest with what to do about it."""

import re
from collections.abc import Iterable
from typing import Literal, Self, get_args

from chestlab.errors import Concern
from chestlab.experiments.metrics.results import AnyResults

# The gravest comes first. What makes the figures wrong comes before what limits their meaning.
Kind = Literal[
    "labels changed", "random split", "site", "chance", "column", "shortcut", "unfamiliar", "data", "interval", "reach"
]

_ADVICE: dict[Kind, str] = {
    "labels changed": "Confirm the figures on images whose labels nobody has compared with a model's answers.",
    "random split": "Run again without --split random.",
    "chance": "Check the labels in review.html, and then train with more patients or another recipe.",
    "site": "Collect every kind of label at each site, or train on one site and evaluate at another.",
    "column": "Score the model within each value of that column, with --evaluation.by.",
    "shortcut": "Run `chestlab audit` on the data, and test the model at another hospital with `chestlab evaluate`.",
    "unfamiliar": "Look at the unfamiliar ones in review.html. If they are sound, `chestlab adapt` the model to them.",
    "data": "Put that right if you can, and go through the errors in review.html.",
    "interval": "Set the interval on images like these, with `chestlab adapt`.",
    "reach": "Go through the errors in review.html, and then test at another hospital with `chestlab evaluate`.",
}


class Doubt(str):
    """A sentence of the verdict that speaks against the figures. Unlike a `Concern`, it names no file or patient."""

    kind: Kind
    advice: str

    @classmethod
    def of(cls, kind: Kind, sentence: str, advice: str = "") -> Self:
        """Return `sentence` as a doubt of this `kind`. `advice` replaces the usual next step for that kind."""
        doubt = cls(sentence)
        doubt.kind, doubt.advice = kind, advice or _ADVICE[kind]
        return doubt


def gravest(verdict: Iterable[str], results: AnyResults) -> Doubt:
    """Return the gravest doubt or concern among the sentences of `verdict`, or else the `reach_of` its `results`."""
    doubts = [_as_doubt(one) if isinstance(one, Concern) else one for one in verdict]
    found = [one for one in doubts if isinstance(one, Doubt)]
    return min([*found, reach_of(results)], key=lambda doubt: get_args(Kind).index(doubt.kind))


def reach_of(results: AnyResults) -> Doubt:
    """Return the doubt that every result leaves: how far the test set of `results` stands for other hospitals."""
    if results.split == "external":
        return Doubt.of("reach", "One set does not show how the model does at every other hospital.")
    if results.left_out:
        count = len(results.sites_left_out or [])
        return Doubt.of(
            "reach", f"The {count} values of {results.left_out} that were left out may not stand for others."
        )
    sentence = "It was tested on the same source that it learnt from, and models often do worse at another hospital."
    if "site" in (results.by or {}):
        return Doubt.of("reach", sentence, "Go through the errors in review.html, and run again with --leave-out site.")
    return Doubt.of("reach", sentence)


def _as_doubt(concern: Concern) -> Doubt:
    """Where a concern goes on to name an option that mends it, that part is the advice."""
    return Doubt.of("data", *re.split(r"(?<=\.) (?=--|To )", concern, maxsplit=1))
