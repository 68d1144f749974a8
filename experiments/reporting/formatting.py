"""Formatting metrics as text, in the same way for the terminal, the report and a study's tables."""

from chestlab.experiments.metrics.classification import METRICS
from chestlab.experiments.metrics.number_verdict import rounded
from chestlab.experiments.metrics.results import Difference, Figures
from chestlab.experiments.metrics.site_differences import has_too_few_sites

HEADINGS = dict(
    zip(METRICS, ["Accuracy", "Balanced", "Precision", "Sensitivity", "Specificity", "F1", "AUC", "NPV"], strict=True)
)
INTERVAL_NOTE = "The 95% intervals resample whole groups. They leave out the variance of training."
REPEATS_NOTE = "The 95% intervals resample whole groups. Those of differences also cover the variance of training."
WITHIN_SITES = "AUC within sites"
WITHIN_SITES_NOTE = (
    "Each site was scored by a model of its own, so the AUC is the mean over the sites that have more than one class."
)
THESE_SITES_NOTE = "An interval 'at these sites' covers the choice of patients there, and says nothing of a new site."

_DECIMALS = ("auc", "average_precision", "ece", "brier", "dice", "dice_by_group", "r2")
_IN_UNIT = ("mae", "median_mae", "rmse", "bias", "interval_width")


def format_figure(name: str, value: float | None) -> str:
    """Format the `value` of the metric `name` as a percentage, with three decimals, or in the labels' unit."""
    if value is None:
        return "undefined"
    if name in _IN_UNIT:
        return rounded(value)
    return f"{value:.3f}" if name in _DECIMALS else f"{100 * value:.1f}%"


def format_interval(name: str, block: Figures) -> str:
    """Format the 95% interval of the metric `name` in `block`. Return empty text if it has none."""
    interval = block.intervals.get(name)
    dash = " to " if name in ("bias", "r2") else "\u2013"  # these can be negative
    return dash.join(format_figure(name, end).rstrip("%") for end in interval) if interval else ""


def format_difference(name: str, difference: tuple[float, float, float] | None) -> str:
    """Format a `difference` in the metric `name` with its interval, and say whether it is higher or lower."""
    if difference is None:
        return "undefined"
    if name in _IN_UNIT:
        value, low, high = (rounded(x, sign=True) for x in difference)
    else:
        value, low, high = (f"{x:+z.3f}" if name in _DECIMALS else f"{100 * x:+z.1f}" for x in difference)
    if difference[1] > 0:
        verdict = "higher"
    elif difference[2] < 0:
        verdict = "lower"
    else:
        verdict = "cannot tell"
    return f"{value} ({low} to {high}), {verdict}"


def format_site_difference(name: str, for_new_site: Difference | None, at_these_sites: Difference | None) -> str:
    """Format the difference in `name` `for_new_site` if it is clear, and otherwise the one `at_these_sites`."""
    if for_new_site is None or for_new_site.is_clear:
        return format_difference(name, for_new_site)
    text = f"{format_difference(name, at_these_sites)} at these sites"
    if has_too_few_sites(for_new_site, at_these_sites):
        return f"{text}; too few sites to tell for a new one"
    return text
