"""Turning test predictions into results, in the same way for a run, its folds, an evaluation and an adaptation."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from chestlab.datamodules.audit.checks import count
from chestlab.datamodules.audit.columns import TableColumns
from chestlab.datamodules.corrections import is_relabelled, with_correction_columns
from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.label_kinds import LabelKind
from chestlab.datamodules.patients.ids import patient_key
from chestlab.datamodules.site_classes import site_gives_away
from chestlab.errors import Concern
from chestlab.experiments.evaluation.evaluator import scores_by_subgroup
from chestlab.experiments.evaluation.evaluators import EVALUATORS
from chestlab.experiments.evaluation.seen_in_pretraining import seen_in_pretraining
from chestlab.experiments.metrics.base_predictions import BasePredictions
from chestlab.experiments.metrics.doubts import Doubt, gravest
from chestlab.experiments.metrics.results import AnyResults, Members
from chestlab.experiments.model.card import ModelCard


def assess(
    predictions: BasePredictions,
    images: ImageSet,
    card: ModelCard,
    shortcuts: Mapping[str, BasePredictions],
    by: list[str],
    **facts: Any,
) -> AnyResults:
    """Score a test set.

    Args:
        predictions: The model's predictions on the test images.
        images: All images, each with its split.
        card: The model's card.
        shortcuts: Each baseline's predictions for the same images.
        by: The columns to break the results down by, besides the site.
        **facts: Further fields of the results, which cannot be computed here.

    Returns:
        The metrics, with a verdict in words.
    """
    rows, labels = images.rows, images.table.label_kind
    columns = {key: heading for key, heading in TableColumns(images).headings.items() if key in shortcuts}
    common = {
        "shortcut_columns": columns or None,
        "classes": predictions.classes,
        "level": card.level,
        "rule": card.rule,
        "test": predictions.scores(),
        "pooled": None if predictions.left_out is None else predictions.but(left_out=None).scores(),
        "unfamiliar": None if predictions.unfamiliar is None else predictions.unfamiliar.mean(),
        "members": members_of(rows, labels, out_of_fold=predictions.fold is not None),
    }
    tested = with_correction_columns(rows).set_index("id").loc[predictions.column("id")]
    if is_relabelled(tested).any():
        common["uncorrected"] = predictions.but(label=card.target.encode(tested["listed_label"])).scores()
    subgroups = scores_by_subgroup(predictions, images, by)
    results = EVALUATORS[card.kind].results(
        predictions, images, card, shortcuts, by, common | {"by": subgroups} | facts
    )
    # If the site predicts the label, every metric is suspect, so that warning comes first.
    of_sites = [Doubt.of("site", one) for one in site_gives_away(rows[rows["split"] != "unused"], labels)]
    concerns = [notice for notice in facts["notices"] if isinstance(notice, Concern)]
    backbones = [backbone for node in card.nodes for backbone in node.network.backbones]
    concerns += seen_in_pretraining(backbones, images.where(rows["id"].isin(predictions.column("id"))))
    verdict = [*_of_corrections(rows), *of_sites, *results.verdict, *concerns]
    doubt = gravest(verdict, results)
    return results.model_copy(update={"verdict": verdict, "doubt": str(doubt), "advice": doubt.advice})


def _of_corrections(rows: pd.DataFrame) -> list[Doubt]:
    """A reviewer looks hardest where the model disagrees, so such corrections raise its figures even if it is wrong."""
    seen = with_correction_columns(rows).query("prediction_seen")
    relabelled, withdrawn = (is_relabelled(seen) & (seen["split"] == "test")).sum(), seen["withdrawn"].sum()
    changes = [f"{relabelled} test labels were changed"] if relabelled else []
    changes += [f"{withdrawn} samples were left out"] if withdrawn else []
    sentence = f"{' and '.join(changes)} after their predictions were seen, which flatters the figures."
    return [Doubt.of("labels changed", sentence)] if changes else []


def members_of(rows: pd.DataFrame, labels: LabelKind, out_of_fold: bool) -> dict[str, Members]:
    """Count the images, groups, patients, classes and sites in each split.

    Args:
        rows: A row for each image, with its split.
        labels: The kind of label, which says how labels are counted.
        out_of_fold: Whether the run has folds. It then has no training split, but some images may never be tested.

    Returns:
        The counts of each split that is not empty.
    """
    ids = rows["patient"].mask(rows["patient"] == "", rows["header_patient"]).map(patient_key)
    parts = {name: rows[rows["split"] == name] for name in ("train", "val", "test", "unused")}
    if out_of_fold:
        parts = {"test": parts["test"], "never_tested": parts["train"], "unused": parts["unused"]}
    counted = labels.counted(rows["label"])
    return {
        name: Members(
            images=len(part),
            groups=part["group"].nunique(),
            patients=len(set(ids[part.index]) - {""}),
            by_class=count(counted[part.index]),
            by_site=count(part["source"]),
        )
        for name, part in parts.items()
        if len(part)
    }
