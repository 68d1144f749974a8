"""The verdict: a model's metrics summed up in sentences, with the reasons to distrust them."""

import shlex
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from chestlab.datamodules.audit.columns import TOGETHER, column_title
from chestlab.errors import some_of
from chestlab.experiments.metrics.doubts import Doubt
from chestlab.experiments.metrics.finding_predictions import FEWEST_TO_SCORE
from chestlab.experiments.metrics.intervals import paired_difference
from chestlab.experiments.metrics.predictions import Predictions
from chestlab.experiments.metrics.results import Accuracy, AnyResults, Difference, Results
from chestlab.experiments.metrics.site_differences import SiteDifferences, has_too_few_sites, site_differences

FEWEST_IN_SUBGROUP = 5  # groups that a subgroup needs to be named as the worst, or to be sent to W&B
_MANY_UNFAMILIAR = 0.1
_MOST_SITES_NAMED, _MOST_FINDINGS_NAMED = 10, 3
_WORST_FIRST = ("loses to", "does not beat", "cannot be shown to beat", "beats")
_TELLING = 0.5  # a column is a doubt if it gets this share of the way from chance to the model's score
_SHORTCUT_NAMES = {
    "thumbnail_lookup": "the nearest thumbnail",
    "border": "the image border",
    "file_properties": "file size and format",
    "outside_lungs": "what lies outside the lungs",
    "lung_shape": "the lungs' outline",
}


class _Outcome(NamedTuple):
    """How the model fares against one or more shortcut baselines, as parts of a sentence."""

    verb: str
    whom: str
    remark: str = ""


def verdict_on_classes(results: Results, model: Predictions, shortcuts: Mapping[str, Predictions]) -> list[str]:
    """Return the sentences that sum up `results`, given the predictions of the model and of the shortcuts."""
    chance = 1 / len(set(model.label))
    verdict = _verdict(results, model, shortcuts, [_against_chance(results, chance)], "balanced_accuracy", chance)
    if results.positive is None:
        verdict.append(
            "The names do not say which class is the positive one, so each is reported, and there is no operating "
            "point. To choose: --evaluation.positive CLASS"
        )
    return verdict


def verdict_on_findings(results: Results, model: Predictions, shortcuts: Mapping[str, Predictions]) -> list[str]:
    """Return the sentences that sum up the `results` of a model of findings. See `verdict_on_classes`."""
    return _verdict(results, model, shortcuts, _of_findings(results), "auc", 0.5)


def caveats(results: AnyResults) -> Iterator[str]:
    """Yield a sentence for each general reason to distrust `results`."""
    if (results.unfamiliar or 0) > _MANY_UNFAMILIAR:
        share = f"{results.unfamiliar:.0%} of the test {results.level}s"
        yield Doubt.of("unfamiliar", f"{share} are unlike the model's training data.")
    if results.split == "random":
        yield Doubt.of(
            "random split",
            "The split is random, so a patient can be in more than one split, which inflates every figure.",
        )


def shortcut_name(key: str, results: AnyResults) -> str:
    """Return what a sentence calls the baseline `key` among the shortcuts of `results`."""
    return _SHORTCUT_NAMES.get(key) or column_title(key, results.shortcut_columns or {})


def telling_column(results: AnyResults, gains: Mapping[str, float], model_gain: float) -> str | None:
    """Return the key of the table's column that does much of what the model does, or None if there is none.

    Args:
        results: The results, which say which shortcuts are columns.
        gains: How far each shortcut that clearly beats chance lies above it.
        model_gain: How far the model does.
    """
    telling = {key: gain for key, gain in gains.items() if gain >= _TELLING * model_gain}
    alone = [key for key in results.shortcut_columns or {} if key in telling]
    if alone:
        return max(alone, key=telling.__getitem__)
    return TOGETHER if TOGETHER in telling else None


def column_doubt(results: AnyResults, key: str, score: str) -> Doubt:
    """Return the doubt that the column `key` of `results` predicts the label. `score` says how well, in words."""
    headings = results.shortcut_columns or {}
    names = ",".join(headings.values()) if key == TOGETHER else headings[key]
    advice = f"See how it does within each value, with --evaluation.by {shlex.quote(names)}."
    if all(name in (results.by or {}) for name in names.split(",")):
        advice = f"Trust the report's figures by {names} more than those of the whole test set."
    return Doubt.of(
        "column",
        f"Guessing from {shortcut_name(key, results)} alone gives {score}. It may have learnt that shortcut.",
        advice,
    )


def _verdict(
    results: Results,
    model: Predictions,
    shortcuts: Mapping[str, Predictions],
    opening: list[str],
    headline: str,
    chance: float,
) -> list[str]:
    """`opening` compares the figure named `headline` with `chance`."""
    shortcuts = shortcuts if results.test.accuracy is not None else {}
    outcomes, verdict = _against_shortcuts(results, model, shortcuts), list(opening)
    # Beating chance means little where a shortcut does as well, so the worse news leads.
    if outcomes and outcomes[0].verb != "beats" and (results.test.intervals.get(headline) or (0, 1))[0] > chance:
        worst, (low, high) = outcomes.pop(0), _interval(results.test)
        figure = f"{results.test.balanced_accuracy:.1%} ({100 * low:.1f} to {100 * high:.1f})"
        sentence = f"The model {worst.verb} {worst.whom}, with a balanced accuracy of {figure}.{worst.remark}"
        verdict.insert(0, Doubt.of("shortcut", sentence))
    verdict += _within_sites(results, model)
    verdict += [f"It {one.verb} {one.whom}.{one.remark}" for one in outcomes]
    verdict += _telling_shortcuts(results, shortcuts, chance)
    verdict += _telling_columns(results, shortcuts, chance)
    return [*verdict, *where_it_looks(results), *_worst_subgroups(results), *caveats(results)]


def _of_findings(results: Results) -> list[str]:
    scored, test = results.findings or {}, results.test
    rare = [name for name in results.classes if name not in scored]
    sentences = [f"Too rare to score, with under {FEWEST_TO_SCORE} test patients: {', '.join(rare)}."] if rare else []
    if not scored:
        return sentences
    low, high = test.intervals["auc"] or (0, 1)
    outcome = _compared_with_chance(low, high, 0.5)
    if unsure := [name for name, one in scored.items() if (one.intervals["auc"] or (0, 1))[0] <= 0.5]:
        sentences.append(f"It cannot be shown to beat chance for {', '.join(unsure)}.")
    figures = f"{test.auc:.3f} ({low:.3f} to {high:.3f}), and its mean average precision {test.average_precision:.3f}"
    opening = f"The model {outcome} chance: its mean AUC over {len(scored)} findings is {figures}."
    return [opening if outcome == "beats" else Doubt.of("chance", opening), *sentences]


def _compared_with_chance(low: float, high: float, chance: float) -> str:
    if low > chance:
        return "beats"
    return "is worse than" if high < chance else "cannot be told from"


def _against_chance(results: Results, chance: float) -> str:
    if chance == 1:
        sentence = "The test set has only one class, so it cannot tell whether the model beats chance."
        return Doubt.of("chance", sentence, "Test on a set that has every class.")
    low, high = _interval(results.test)
    outcome = _compared_with_chance(low, high, chance)
    figure = f"{results.test.balanced_accuracy:.1%} ({100 * low:.1f} to {100 * high:.1f})"
    sentence = f"The model {outcome} chance: its balanced accuracy is {figure}, against {chance:.1%}."
    return sentence if outcome == "beats" else Doubt.of("chance", sentence)


def _against_shortcuts(results: Results, model: Predictions, shortcuts: Mapping[str, Predictions]) -> list[_Outcome]:
    """The worst outcome comes first."""
    named: dict[str, list[str]] = {}
    outcomes, scores = list[_Outcome](), results.shortcuts or {}
    for name, shortcut in shortcuts.items():
        title = f"{shortcut_name(name, results)} ({scores[name].balanced_accuracy:.1%})"
        difference = paired_difference(shortcut, model)["balanced_accuracy"] or Difference(0, 0, 0)
        sites = None if difference.is_clear else site_differences(shortcut, model)
        if sites and has_too_few_sites(difference, sites.together["balanced_accuracy"]):
            outcomes.append(_at_too_few_sites("beats" if difference.value > 0 else "loses to", title, sites))
        elif difference.is_clear:
            named.setdefault("beats" if difference.value > 0 else "loses to", []).append(title)
        else:
            named.setdefault("cannot be shown to beat" if difference.value > 0 else "does not beat", []).append(title)
    for verb, titles in named.items():
        baselines = "baselines" if len(titles) > 1 else "baseline"
        outcomes.append(_Outcome(verb, f"the shortcut {baselines} of {', '.join(titles)}"))
    return sorted(outcomes, key=lambda outcome: _WORST_FIRST.index(outcome.verb))


def _at_too_few_sites(verb: str, title: str, sites: SiteDifferences) -> _Outcome:
    each = [
        f"{100 * one.value:+z.1f} ({100 * one.low:+z.1f} to {100 * one.high:+z.1f}) at {site}"
        for site, figures in sites.by_site.items()
        if (one := figures["balanced_accuracy"])
    ]
    remark = (
        f" But {len(sites.by_site)} sites are too few to show that for a new one. Within each, its balanced accuracy "
        f"differs from that baseline's by {some_of(each, _MOST_SITES_NAMED)}."
    )
    return _Outcome(verb, f"the shortcut baseline of {title} at these sites", remark)


def _telling_shortcuts(results: Results, shortcuts: Mapping[str, Predictions], chance: float) -> Iterator[str]:
    scores = results.shortcuts or {}
    if telling := [shortcut_name(name, results) for name in shortcuts if _interval(scores[name])[0] > chance]:
        yield f"A model can beat chance here without looking into the lungs, from {', '.join(telling)} alone."


def _telling_columns(results: Results, shortcuts: Mapping[str, Predictions], chance: float) -> Iterator[str]:
    """Of findings, each is looked at alone, because a mean over many would hide the one that a column gives away."""
    keys = [key for key in [*(results.shortcut_columns or {}), TOGETHER] if key in shortcuts]
    if not keys:
        return
    questions: dict[str, tuple[Accuracy, Mapping[str, Accuracy]]] = {"": (results.test, results.shortcuts or {})}
    if results.findings:
        each = {key: shortcuts[key].each_against_the_rest() for key in keys}
        questions = {
            f" for {name}": (own, {key: each[key][name].scores() for key in keys})
            for name, own in results.findings.items()
        }
    found = []
    for about, (own, scores) in questions.items():
        gains = {
            key: (scores[key].balanced_accuracy or 0) - chance for key in keys if _interval(scores[key])[0] > chance
        }
        if key := telling_column(results, gains, (own.balanced_accuracy or 0) - chance):
            figures = f"{scores[key].balanced_accuracy:.1%}{about}, where the model has {own.balanced_accuracy:.1%}"
            found.append((gains[key], column_doubt(results, key, f"a balanced accuracy of {figures}")))
    yield from (doubt for _, doubt in sorted(found, reverse=True)[:_MOST_FINDINGS_NAMED])


def _within_sites(results: Results, model: Predictions) -> Iterator[str]:
    if model.left_out is None:
        return
    aucs = {site: one.scores().auc for site, one in model.by_left_out_site().items()}
    each = [f"{auc:.3f} at {site}" for site, auc in aucs.items() if auc is not None]
    if results.test.auc is None:
        yield f"There is no AUC, as no {results.left_out} that was left out has enough of more than one class."
        return
    low, high = results.test.intervals["auc"] or (0, 1)
    yield (
        f"With each {results.left_out} left out, its mean AUC within them is {results.test.auc:.3f} ({low:.3f} to "
        f"{high:.3f}): {some_of(each, _MOST_SITES_NAMED)}."
    )
    if without := [site for site, auc in aucs.items() if auc is None]:
        yield f"That mean leaves out {some_of(without, _MOST_SITES_NAMED)}, where too few classes occur for an AUC."


def where_it_looks(results: AnyResults) -> Iterator[str]:
    """Yield sentences on where Grad-CAM lies, if `results` compared it with masks."""
    if attention := results.attention:
        yield (
            f"{attention.in_lungs:.0%} of its Grad-CAM lies inside the lungs, which fill {attention.lung_area:.0%} of "
            "what it is shown."
        )
    if lesions := results.lesions:
        yield (
            f"The map's peak lies in a lesion in {lesions.peak_in_lesion:.0%} of {lesions.n} images, where chance is "
            f"{lesions.chance:.0%}."
        )
        if lesions.lesion_map_peak_in_lesion is not None:
            yield f"The peak of the backbone's lesion map does so in {lesions.lesion_map_peak_in_lesion:.0%}."


def _worst_subgroups(results: Results) -> Iterator[str]:
    for column, subgroups in (results.by or {}).items():
        large = {
            name: one
            for name, one in subgroups.items()
            if one.groups >= FEWEST_IN_SUBGROUP and one.accuracy is not None
        }
        if len(large) > 1:
            name, worst = min(large.items(), key=lambda item: item[1].balanced_accuracy or 0)
            low, high = _interval(worst)
            alone = " of one class" if worst.auc is None else ""
            yield (
                f"By {column}, it does worst on {name}: a balanced accuracy of {worst.balanced_accuracy:.1%} "
                f"({100 * low:.1f} to {100 * high:.1f}) on {worst.n} {results.level}s{alone}."
            )


def _interval(scores: Accuracy) -> tuple[float, float]:
    return scores.intervals["balanced_accuracy"] or (0, 1)
