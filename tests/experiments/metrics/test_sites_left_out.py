"""The figures, differences and verdict of a run that leaves each site out in turn."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, ndtr
from sklearn.metrics import average_precision_score, roc_auc_score

from chestlab.experiments.metrics.classification import calibration_figures
from chestlab.experiments.metrics.finding_predictions import FindingPredictions
from chestlab.experiments.metrics.intervals import paired_difference, summarise
from chestlab.experiments.metrics.predictions import Predictions
from chestlab.experiments.metrics.results import Results
from chestlab.experiments.metrics.site_differences import site_differences
from chestlab.experiments.metrics.verdict import verdict_on_classes
from chestlab.experiments.reporting.formatting import format_site_difference


def at_sites(counts, gaps, offsets=0, seed=0):
    """`counts` are each site's (healthy, ill). Its ill score `gaps` higher, and its model adds `offsets` to all."""
    label = np.concatenate([np.repeat([0, 1], pair) for pair in counts])
    fold = np.arange(len(counts)).repeat(np.sum(counts, axis=1))
    gap, offset = (np.broadcast_to(values, len(counts))[fold] for values in (gaps, offsets))
    score = expit(np.random.default_rng(seed).normal(gap * (label - 0.5) + offset))
    answers = (score > 0.5).astype(int), np.column_stack([1 - score, score])
    site = np.array(list("ABCDEF"), object)[fold]
    return Predictions(["healthy", "ill"], "ill", label, *answers, np.arange(len(label)), fold=fold, left_out=site)


def verdict_of(model, **shortcuts):
    results = Results(
        recipe="probe",
        split="grouped",
        kept_together="patients",
        split_description="",
        synthetic=False,
        classes=model.classes,
        positive="ill",
        test=model.scores(),
        left_out=None if model.left_out is None else "site",
        confusion=model.confusion.tolist(),
        calibration=summarise(model, calibration_figures),
        shortcuts={name: summarise(one) for name, one in shortcuts.items()},
        notices=[],
    )
    return verdict_on_classes(results, model, shortcuts)


def test_the_auc_is_the_mean_over_sites_with_both_classes_whatever_their_models_add():
    counts = [(80, 10), (10, 30), (0, 40)]
    plain, shifted = at_sites(counts, 1), at_sites(counts, 1, [-3, 3, 5])
    each = [roc_auc_score(one.label, one.probability[:, 1]) for one in list(plain.by_left_out_site().values())[:2]]
    assert [plain.scores().auc, shifted.scores().auc] == pytest.approx([np.mean(each)] * 2)
    assert replace(shifted, left_out=None).scores().auc > np.mean(each) + 0.1
    assert "That mean leaves out C" in " ".join(verdict_of(plain))


def test_sites_of_one_class_each_give_no_auc():
    model = at_sites([(20, 0), (0, 20)], 0, [-3, 3])
    assert (model.scores().auc, model.scores().intervals["auc"]) == (None, None)
    assert "There is no AUC" in " ".join(verdict_of(model))


def test_findings_are_ranked_within_sites_too():
    parts = [at_sites([(30, 10), (10, 30)], gap, [-2, 2], seed=gap) for gap in (1, 2)]
    label, score = np.column_stack([parts[0].label] * 2), np.column_stack([one.probability[:, 1] for one in parts])
    model = FindingPredictions(["a", "b"], None, label, score > 0.5, score, parts[0].group, left_out=parts[0].left_out)
    cells = [(one.label, one.probability[:, 1]) for part in parts for one in part.by_left_out_site().values()]
    scores = model.scores()
    assert scores.auc == pytest.approx(np.mean([roc_auc_score(*cell) for cell in cells]))
    assert scores.average_precision == pytest.approx(np.mean([average_precision_score(*cell) for cell in cells]))


@pytest.mark.parametrize("counts", [[(40, 40), (15, 10)], [(60, 60), (20, 1), (5, 5)]])
def test_the_interval_of_the_mean_holds_the_truth(counts):
    intervals = np.array([at_sites(counts, 1.5, seed=seed).scores().intervals["auc"] for seed in range(30)])
    truth = ndtr(1.5 / np.sqrt(2))
    assert ((intervals[:, 0] < truth) & (truth < intervals[:, 1])).mean() >= 0.9
    assert np.diff(intervals).mean() < 0.5


def test_where_too_few_sites_leave_a_difference_open_it_is_said_and_given_for_each():
    counts = [(100, 100), (100, 100), (0, 50)]
    model, shortcut = at_sites(counts, [1, 3, 2]), at_sites(counts, 0, seed=1)
    overall, sites = paired_difference(shortcut, model)["balanced_accuracy"], site_differences(shortcut, model)
    assert not overall.is_clear
    assert [figures["balanced_accuracy"].is_clear for figures in sites.by_site.values()] == [True] * 3
    text = format_site_difference("balanced_accuracy", overall, sites.together["balanced_accuracy"])
    assert text.endswith("higher at these sites; too few sites to tell for a new one")
    (sentence,) = [one for one in verdict_of(model, border=shortcut) if "border" in one]
    assert sentence.startswith("It beats")
    assert all(words in sentence for words in ("3 sites are too few", "at A", "at B", "at C"))


@pytest.mark.parametrize(
    ("gap", "shortcut_gap", "opening"),
    [
        (1.5, 4, "The model loses to the shortcut baseline of file size"),
        (1.5, 1.5, "The model does not beat the shortcut baseline of file size"),
        (1.5, 1.35, "The model cannot be shown to beat the shortcut baseline of file size"),
        (3, 0, "The model beats chance"),
        (0, 4, "The model cannot be told from chance"),
    ],
)
def test_the_verdict_leads_with_the_worse_news(gap, shortcut_gap, opening):
    model, size, border = (
        replace(at_sites([(100, 100)], one), fold=None, left_out=None) for one in (gap, shortcut_gap, 0)
    )
    verdict = verdict_of(model, border=border, file_properties=size)
    assert verdict[0].startswith(opening)
    assert sum("chance: its balanced accuracy" in sentence for sentence in verdict) == 1
