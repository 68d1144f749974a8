"""The few plain lines with which the terminal ends, and the report and the model card open."""

from chestlab.experiments.metrics.results import AnyResults
from chestlab.experiments.reporting.presentation import with_interval
from chestlab.experiments.reporting.presentations import PRESENTATIONS

_GROUPS = {"patients": "patients", "inferred patients": "inferred patients"}


def brief_of(results: AnyResults) -> dict[str, str]:
    """Return what was predicted, on whom, how well, the gravest doubt and the next step of `results`, by heading."""
    presentation = PRESENTATIONS[results.kind]
    outcome = presentation.outcome(results)
    if results.uncorrected:
        figure = presentation.against_shortcuts
        before = with_interval(figure, results.uncorrected)
        outcome += f" Against the labels before correction, the {presentation.spelt_out(figure)} is {before}."
    lines = {
        "Task": f"To {presentation.task(results)}, from each {results.level}.",
        "Tested on": _tested_on(results),
        "Result": outcome,
        "Doubt": results.doubt,
        "Next": results.advice,
    }
    return {heading: line for heading, line in lines.items() if line}  # earlier versions stored no doubt


def title_of(results: AnyResults, data: str = "") -> str:
    """Return a title that names the task of `results`, and the `data` if its name is given."""
    subject = PRESENTATIONS[results.kind].subject(results)
    return f"{subject[0].upper()}{subject[1:]}{f', in {data}' if data else ''}"


def _tested_on(results: AnyResults) -> str:
    test, sites = results.test, (results.members or {}).get("test")
    who = f"{test.n:,} {results.level}s"
    if results.kept_together in _GROUPS:
        who += f" of {test.groups:,} {_GROUPS[results.kept_together]}"
    if sites and len(sites.by_site) > 1:
        who += f" at {len(sites.by_site)} sites"
    if results.split == "external":
        how = results.split_description.partition(", for a model from")[0]
    elif results.left_out:
        how = f"each by a model that never saw its {results.left_out}"
    elif results.is_out_of_fold:
        how = f"by {len(results.folds or [])}-fold cross-validation"
    else:
        how = "held out at random" if results.split == "random" else "held out from training"
    return f"{'SYNTHETIC DATA. ' if results.synthetic else ''}{who}, {how}."
