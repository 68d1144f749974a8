"""review.html, on which a person goes through every prediction and corrects labels."""

from typing import Any

import numpy as np
import pandas as pd

from chestlab.datamodules.attributes import subgroups_of
from chestlab.datamodules.audit.columns import TableColumns
from chestlab.datamodules.corrections import is_relabelled, with_correction_columns
from chestlab.datamodules.image_set import ImageSet
from chestlab.datamodules.layouts.spreadsheet import heading_key
from chestlab.experiments.metrics.base_predictions import BasePredictions
from chestlab.experiments.metrics.results import AnyResults
from chestlab.experiments.reporting.examples import Examples
from chestlab.experiments.reporting.presentations import PRESENTATIONS
from chestlab.experiments.reporting.rendering import render
from chestlab.experiments.reporting.review_images import MOST_LARGE, draw_samples
from chestlab.storage import fingerprint


def review_page(
    title: str, results: AnyResults, predictions: BasePredictions, examples: Examples, by: list[str]
) -> bytes:
    """Return review.html.

    Args:
        title: The title of the report.
        results: The metrics.
        predictions: The predictions that were scored.
        examples: The source of the images and maps.
        by: The columns to filter by, besides the site, view, sex and age.
    """
    cases, own = PRESENTATIONS[results.kind].cases(predictions), examples.predictions
    table = cases.table.assign(
        id=predictions.column("id"),
        path=predictions.column("path"),
        fold=0 if own.fold is None else own.fold,
        unfamiliar=False if predictions.unfamiliar is None else predictions.unfamiliar,
    )
    if "about" not in table:
        table["about"] = list(map(examples.models[0].target.explained, own.probability, own.predicted))
    first = table.sort_values(["suspect", "wrong", "unfamiliar", "suspicion"], ascending=False, kind="stable")
    drawn = draw_samples(examples.images, first[["id", "fold", "about"]], examples.models, examples.store)
    filters = cases.filters | _subgroups(examples.images, table["id"], by)
    if own.fold is not None and not results.left_out:
        filters["Fold"] = pd.Categorical(own.fold)
    content = {
        "key": fingerprint([table[name].tolist() for name in ("id", "label", "predicted")]),
        "kind": results.kind,
        "level": results.level,
        "outputs": predictions.classes,
        "root": f"{examples.images.table.root.absolute().as_uri()}/",
        "columns": {
            name: (cells.round(4) if cells.dtype.kind == "f" else cells).tolist() for name, cells in table.items()
        },
        "filters": [_filter(name, values) for name, values in filters.items() if len(set(values.codes)) > 1],
        "findings": cases.findings,
        "earlier": _earlier_corrections(examples.images),
    }
    pictures = [(name, drawn[name]) for name in first["id"] if name in drawn]
    return render(
        "review.html",
        title=title,
        rule=cases.rule,
        content=content,
        first_pictures=pictures[:MOST_LARGE],
        more_pictures=pictures[MOST_LARGE:],
        results=results,
    )


def _subgroups(images: ImageSet, ids: pd.Series, by: list[str]) -> dict[str, pd.Categorical]:
    known, asked = TableColumns(images), subgroups_of(images, by)
    columns = {heading_key(known.headings[key]): (key, cells.array) for key, cells in known.values.items()}
    columns = {heading_key(name): (name, cells) for name, cells in asked.items()} | columns
    rows = pd.Index(images.rows["id"]).get_indexer(ids)
    return {name[0].upper() + name[1:]: cells[rows].remove_unused_categories() for name, cells in columns.values()}


def _filter(name: str, values: pd.Categorical) -> dict[str, Any]:
    return {"name": name, "values": list(map(str, values.categories)), "codes": np.asarray(values.codes).tolist()}


def _earlier_corrections(images: ImageSet) -> list[dict[str, Any]]:
    """The page saves these again with its own, so that one file always holds them all."""
    rows = with_correction_columns(images.rows)
    names = {"listed_label": "was", "withdrawn": "leaveOut", "prediction_seen": "seen"}
    changed = rows.loc[is_relabelled(rows) | rows["withdrawn"], ["id", "path", "label", *names]]
    return changed.rename(columns=names).to_dict("records")
