"""The report's charts, as SVG."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import matplotlib
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import MaxNLocator
from sklearn.metrics import precision_recall_curve, roc_curve

from chestlab.experiments.metrics.classification import confidence_bins
from chestlab.experiments.metrics.predictions import Predictions
from chestlab.experiments.metrics.results import Figures
from chestlab.experiments.reporting.presentation import Presentation, ResultRow

_MOST_IN_LEGEND = 4  # there are as many colours
GUIDE = {"color": "#9aa5b1", "linestyle": ":", "linewidth": 1}
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "chestlab",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#9aa5b1",
    "axes.prop_cycle": cycler(color=["#1d63b8", "#d9730d", "#2b8a5e", "#8a4fbf"]),
    "legend.frameon": False,
}


def prediction_charts(predictions: Predictions) -> dict[str, bytes]:
    """Return the ROC, precision-recall and reliability charts of `predictions` as SVG, by title."""
    charts: dict[str, bytes] = {}
    at_threshold = {predictions.positive: predictions.at_threshold()} if predictions.positive else None
    for name, binary in (at_threshold or predictions.each_against_the_rest()).items():
        label, each = binary.label, binary.by_left_out_site() or {"": binary}  # a curve is one model's
        curves = {site: one for site, one in each.items() if len(set(one.label)) > 1}
        if not curves:
            continue
        is_named = len(curves) <= _MOST_IN_LEGEND
        with chart(charts, f"ROC for {name}", "1 - specificity", "Sensitivity") as axes:
            axes.plot([0, 1], [0, 1], **GUIDE)  # type: ignore[arg-type]
            for site, own in curves.items():
                axes.plot(*roc_curve(own.label, own.probability[:, 1])[:2], label=site[:20] if is_named else None)
            point = binary.predicted[label == 0].mean(), binary.predicted[label == 1].mean()
            axes.plot(*point, "o", label="at the threshold" if at_threshold else "most probable class")
            axes.legend(loc="lower right")
        with chart(charts, f"Precision against sensitivity for {name}", "Sensitivity", "Precision") as axes:
            for own in curves.values():
                precision, recall, _ = precision_recall_curve(own.label, own.probability[:, 1])
                axes.axhline(own.label.mean(), **GUIDE)  # type: ignore[arg-type]
                axes.step(recall, precision, where="post")
            axes.set_ylim(-0.05, 1.05)
    predictions = predictions.for_scoring()
    if not len(predictions.label):
        return charts
    with chart(charts, "Reliability", "Confidence (area: images)", "Accuracy") as axes:
        outcomes = pd.DataFrame(
            {"confidence": predictions.confidence, "right": predictions.label == predictions.predicted}
        )
        bins = outcomes.groupby(confidence_bins(predictions.confidence))
        axes.plot([0, 1], [0, 1], **GUIDE)  # type: ignore[arg-type]
        axes.scatter(
            bins["confidence"].mean(), bins["right"].mean(), 8 + 250 * bins.size() / len(outcomes), clip_on=False
        )
    return charts


def forest_plot(rows: Sequence[ResultRow], overall: Figures, presentation: Presentation) -> bytes:
    """Return a forest plot of subgroups as SVG.

    Args:
        rows: The title and the scores of each subgroup.
        overall: The scores of the whole test set, which are drawn as a line.
        presentation: Says which metrics to plot.
    """
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(10, 0.7 + 0.24 * len(rows)), layout="constrained")
        for axes, name in zip(
            figure.subplots(1, len(presentation.in_forest), sharey=True), presentation.in_forest, strict=True
        ):
            if (whole := getattr(overall, name)) is not None:
                axes.axvline(whole, **GUIDE)
            for place, (_, block) in enumerate(rows):
                if interval := block.intervals.get(name):
                    axes.plot(interval, [place, place], color="#1d63b8")
                    axes.plot(getattr(block, name), place, "s", color="#1d63b8", markersize=5, clip_on=False)
            axes.set(xlim=presentation.forest_range, ylim=(len(rows) - 0.5, -0.5), xlabel=presentation.figures[name])
            axes.set_yticks(range(len(rows)), [title[:40] for title, _ in rows])
        return _as_svg(figure)


def training_charts(stage: str, history: pd.DataFrame, first_kept: int, last_kept: int) -> dict[str, bytes]:
    """Return charts of a stage's losses and scores by epoch, as SVG by title.

    Args:
        stage: The stage's name.
        history: Its history.csv.
        first_kept: The first epoch whose weights were kept. The kept epochs are shaded.
        last_kept: The last such epoch.
    """
    charts: dict[str, bytes] = {}
    losses = [column for column in history.columns if column.endswith("loss")]
    scores = [
        column
        for column in history.columns
        if column.endswith(("balanced_accuracy", "auc", "spread", "knn_accuracy", "dice", "mae"))
    ]
    for title, columns in [("loss", losses), ("scores", scores)]:
        with chart(charts, f"{stage}: {title}", "Epoch (shaded: kept)", "") as axes:
            for column in columns:
                known = history.dropna(subset=column)
                axes.plot(known["epoch"], known[column], marker="." if len(known) < 30 else "", label=column)
            axes.axvspan(first_kept - 0.2, last_kept + 0.2, color="grey", alpha=0.15, linewidth=0)
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            axes.legend()
    return charts


@contextmanager
def chart(charts: dict[str, bytes], title: str, x_label: str, y_label: str) -> Iterator[Axes]:
    """Yield axes labelled `x_label` and `y_label` to draw on, and then add the drawing to `charts` under `title`."""
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(3.3, 2.6))
        axes = figure.add_axes((0.16, 0.17, 0.8, 0.79), xlabel=x_label, ylabel=y_label)
        yield axes
        charts[title] = _as_svg(figure)


def _as_svg(figure: Figure) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser draws the text, in its own fonts
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(["Date", "Creator", "Type", "Format"]))
    return buffer.getvalue()
