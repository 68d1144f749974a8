"""Setting a model's answers at a new site beside those on its own test set. It needs no labels."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from chestlab.experiments.model.card import AnswerSummary, ModelCard


def summarise_answers(card: ModelCard, predicted: Sequence[Any], marked: int, level: str) -> AnswerSummary:
    """Sum up some answers of a model.

    Args:
        card: The model's card, with the rule that decided.
        predicted: The column `predicted`, which is not empty.
        marked: How many of them are `unfamiliar`.
        level: Whether each is about an `image` or a `scan`.
    """
    means = card.target.mean_answers(pd.Series(predicted))
    return AnswerSummary(n=len(predicted), level=level, rule=card.rule, unfamiliar=marked / len(predicted), means=means)


def summarise_table(card: ModelCard, table: pd.DataFrame) -> AnswerSummary:
    """Sum up the answers in `table`, a predictions.csv of the model with this `card`."""
    return summarise_answers(card, table["predicted"].tolist(), int(table["unfamiliar"].sum()), card.level)


def drift_lines(card: ModelCard, here: AnswerSummary) -> list[str]:
    """Return a line for each figure in `here`, with the same one at home if `card` has one that can be compared."""
    home = card.at_home if card.at_home and card.at_home.level == here.level else None
    at_home = home.means if home and home.rule == here.rule else {}
    lines = []
    if card.guards:
        lines.append(_line("Marked unfamiliar", f"{here.unfamiliar:.1%}", f"{home.unfamiliar:.1%}" if home else None))
    for name, mean in here.means.items():
        heading, figure = card.target.mean_in_words(name, mean)
        lines.append(
            _line(heading, figure, card.target.mean_in_words(name, at_home[name])[1] if name in at_home else None)
        )
    if home:
        lines.append(f"At home means the {home.n:,} {home.level}s that the model was tested on.")
    return lines


def _line(heading: str, here: str, at_home: str | None) -> str:
    return f"{heading}: {here} here, and {at_home} at home." if at_home else f"{heading}: {here}."
