from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit

from chestlab.experiments.evaluation.intervals import paired_difference, summarise
from chestlab.experiments.evaluation.metrics import figures
from chestlab.experiments.evaluation.predictions import Predictions
from chestlab.experiments.reporting.summary import format_figure
from tests.experiments.test_evaluation import binary


def test_what_is_undefined_is_shown_as_undefined():
    never_called = summarise(binary([0, 0, 1, 1], [0.1, 0.2, 0.3, 0.4]))
    assert (never_called["precision"], never_called["intervals"]["precision"], never_called["f1"]) == (None, None, 0)
    only_ill = summarise(binary([1, 1, 1], [0.9, 0.8, 0.1]))
    assert (only_ill["specificity"], only_ill["auc"], only_ill["recall"]) == (None, None, pytest.approx(2 / 3))
    assert format_figure("auc", None) == "undefined"


def test_a_perfect_score_gets_the_wilson_bound_of_its_groups():
    label = np.repeat([0, 1], 200)
    result = summarise(binary(label, label, np.arange(400) // 40))
    assert result["groups"] == 10
    assert result["intervals"]["accuracy"] == pytest.approx([10 / (10 + 1.96**2), 1], abs=1e-4)
    assert result["intervals"]["recall"] == pytest.approx([5 / (5 + 1.96**2), 1], abs=1e-4)


def simulate(random, groups, size, patient_effect, skill=1.5):
    group = np.arange(groups).repeat(size)
    evidence = skill + patient_effect * random.normal(size=groups)[group] + random.normal(size=len(group))
    return binary(group % 2, expit(evidence * (2 * (group % 2) - 1)), group)


@pytest.mark.slow
@pytest.mark.parametrize(("groups", "size", "patient_effect"), [(8, 40, 0.8), (30, 8, 0.8), (150, 1, 0)])
def test_intervals_cover_the_truth_about_95_times_in_100(groups, size, patient_effect):
    random = np.random.default_rng(0)
    truth = figures(simulate(random, 400_000, 1, patient_effect), np.ones((1, 400_000)))
    trials = [summarise(simulate(random, groups, size, patient_effect))["intervals"] for _ in range(300)]
    coverage = {name: np.mean([t[name][0] <= value <= t[name][1] for t in trials]) for name, (value,) in truth.items()}
    print({name: round(float(value), 3) for name, value in coverage.items()})
    assert min(coverage.values()) > 0.9
    assert coverage["accuracy"] < 0.995


def test_slices_of_one_patient_do_not_count_as_independent():
    grouped = simulate(np.random.default_rng(0), 20, 40, patient_effect=1.5)
    naive = binary(grouped.label, grouped.probability[:, 1])
    wide, narrow = (np.ptp(summarise(one)["intervals"]["accuracy"]) for one in (grouped, naive))
    assert wide > 3 * narrow


def test_a_paired_difference_sees_what_separate_intervals_cannot():
    first = simulate(np.random.default_rng(0), 40, 10, patient_effect=1.5, skill=0.5)
    second = binary(first.label, (first.probability[:, 1] + 0.05 * (2 * first.label - 1)).clip(0, 1), first.group)
    value, low, high = paired_difference(first, second)["accuracy"]
    assert 0 < low < value < high
    assert summarise(second)["intervals"]["accuracy"][0] < summarise(first)["accuracy"]


def two_equal_methods(random, repeats, training_effect, same_patients):
    """Pooled predictions of two methods that are equally good on average, though single trainings are not."""
    repeat, patients = np.arange(repeats).repeat(400), 100
    group = np.arange(len(repeat)) // 4 % (patients if same_patients else patients * repeats)
    image = np.arange(len(repeat)) % (400 if same_patients else len(repeat))
    shared = 1.5 + 0.7 * random.normal(size=len(group))[group] + 0.7 * random.normal(size=len(group))[image]

    def method():
        own = 0.3 * random.normal(size=len(group))[group] + 0.4 * random.normal(size=len(group))
        evidence = shared + own + training_effect * random.normal(size=repeats)[repeat]
        return replace(binary(group % 2, expit(evidence * (2 * (group % 2) - 1)), group), repeat=repeat)

    return method(), method()


def as_one_model(pair):
    return [replace(one, repeat=None) for one in pair]


def test_the_auc_of_repeats_does_not_rank_one_models_scores_against_anothers():
    pooled = binary([0, 1, 0, 0, 1, 1], [0.1, 0.2, 0.6, 0.8, 0.7, 0.9])
    apart = summarise(replace(pooled, repeat=np.array([0, 0, 1, 1, 1, 1])))
    assert (apart["auc"], apart["accuracy"]) == pytest.approx(((2 * 1 + 4 * 0.75) / 6, summarise(pooled)["accuracy"]))


def test_repeats_that_disagree_widen_a_difference():
    pair = two_equal_methods(np.random.default_rng(0), 4, 0.5, same_patients=False)
    pooled, repeated = (paired_difference(*one)["accuracy"] for one in (as_one_model(pair), pair))
    assert repeated.value == pytest.approx(pooled.value)
    assert repeated.high - repeated.low > 2 * (pooled.high - pooled.low)


@pytest.mark.slow
@pytest.mark.parametrize(("training_effect", "same_patients"), [(0, False), (0.15, False), (0.15, True)])
def test_differences_between_equal_methods_cover_zero(training_effect, same_patients):
    random = np.random.default_rng(0)
    trials = [two_equal_methods(random, 3, training_effect, same_patients) for _ in range(100)]
    with_training, without = (
        np.mean([low <= 0 <= high for _, low, high in (paired_difference(*pair)["accuracy"] for pair in pairs)])
        for pairs in (trials, map(as_one_model, trials))
    )
    print({"with the variance of training": with_training, "without": without})
    assert with_training > 0.9


def test_an_interval_does_not_depend_on_the_order_of_the_classes():
    one = simulate(np.random.default_rng(0), 10, 10, patient_effect=1)
    other = Predictions(
        one.classes[::-1], one.positive, 1 - one.label, 1 - one.predicted, one.probability[:, ::-1], one.group
    )
    for name, interval in summarise(one)["intervals"].items():
        assert summarise(other)["intervals"][name] == pytest.approx(interval)
