from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit, softmax

from chestlab.experiments.metrics import intervals
from chestlab.experiments.metrics.classification import METRICS, calibration_figures, figures
from chestlab.experiments.metrics.intervals import paired_difference, summarise
from chestlab.experiments.metrics.predictions import Predictions
from chestlab.experiments.reporting.formatting import format_difference, format_figure
from tests.experiments.metrics.test_evaluation import binary


@pytest.fixture
def fewer_resamples(monkeypatch):
    """For the simulations' speed. A noisier variance does not flatter the coverage."""
    monkeypatch.setattr(intervals, "_RESAMPLES", 200)


def every_figure(predictions, weights):
    return figures(predictions, weights) | calibration_figures(predictions, weights)


def test_what_is_undefined_is_shown_as_undefined():
    never_called = summarise(binary([0, 0, 1, 1], [0.1, 0.2, 0.3, 0.4]))
    assert (never_called["precision"], never_called["intervals"]["precision"], never_called["f1"]) == (None, None, 0)
    only_ill = summarise(binary([1, 1, 1], [0.9, 0.8, 0.1]))
    assert (only_ill["specificity"], only_ill["auc"], only_ill["recall"]) == (None, None, pytest.approx(2 / 3))
    assert format_figure("auc", None) == "undefined"


def test_a_perfect_score_gets_the_exact_bound_of_its_groups():
    label = np.repeat([0, 1], 200)
    result = summarise(binary(label, label, np.arange(400) // 40))
    assert result["groups"] == 10
    assert result["intervals"]["recall"] == pytest.approx([0.05 ** (1 / 5), 1])
    assert result["intervals"]["accuracy"] == pytest.approx([1 - (1 - 0.05 ** (1 / 5)) / np.sqrt(2), 1])


def test_one_wrong_slice_does_not_make_a_few_patients_look_like_many():
    label = np.repeat([0, 1], 200)
    score = np.r_[label[:-1], 0]
    assert summarise(binary(label, score, np.arange(400) // 40))["intervals"]["recall"][0] < 0.65


@pytest.mark.parametrize("score", [0.001, 0.012, 0.2, 0.44, 0.9])
def test_one_positive_image_cannot_tell_an_auc_from_chance(score):
    low, high = summarise(binary([0] * 120 + [1], [*np.linspace(0.01, 0.45, 120), score]))["intervals"]["auc"]
    assert low < 0.1
    assert high > 0.9


def test_one_positive_call_does_not_show_a_higher_precision():
    label = np.repeat([0, 1], 20)
    usual, timid = binary(label, np.repeat([1, 0, 1, 0], [10, 10, 18, 2])), binary(label, np.arange(40) == 25)
    assert format_difference("precision", paired_difference(usual, timid)["precision"]).startswith("+35.7")
    for pair in ((usual, timid), (timid, usual)):
        assert format_difference("precision", paired_difference(*pair)["precision"]).endswith("cannot tell")


@pytest.mark.parametrize("score", [[0.1, 0.2, 0.3, 0.4, 0.6, 0.7, 0.8], [0.1, 0.2, 0.3, 0.7, 0.4, 0.6, 0.8]])
def test_agreeing_on_seven_images_does_not_show_two_models_to_be_equal(score):
    model = binary([0, 0, 0, 0, 1, 1, 1], score)
    for name, (value, low, high) in paired_difference(model, model).items():
        assert (low < -0.15, value, high > 0.15) == (True, 0, True), name


def test_a_clearly_better_model_on_40_images_is_higher():
    label = np.repeat([0, 1], 20)
    shortcut = binary(label, np.arange(40) % 2)
    model = binary(label, np.repeat([1, 0, 1, 0], [3, 17, 17, 3]))
    assert paired_difference(shortcut, model)["balanced_accuracy"].low > 0.1
    assert summarise(model)["intervals"]["balanced_accuracy"][0] > 0.65


def test_hundreds_of_images_get_the_textbook_margins():
    label, image = np.repeat([0, 1], 300), np.arange(600) % 300
    first, second = (binary(label, label ^ wrong) for wrong in (image < 60, (image >= 30) & (image < 75)))
    assert np.ptp(summarise(first)["intervals"]["balanced_accuracy"]) / 2 == pytest.approx(
        1.96 * np.sqrt(0.8 * 0.2 / 600), rel=0.06
    )
    _, low, high = paired_difference(first, second)["balanced_accuracy"]
    assert (high - low) / 2 == pytest.approx(1.96 * np.sqrt((0.15 - 0.05**2) / 600), rel=0.06)


def test_any_tiny_test_set_gets_intervals_of_some_width_around_its_figures():
    random = np.random.default_rng(0)
    for _ in range(60):
        n, classes = random.integers(1, 9), list("abc"[: random.integers(2, 4)])
        label, group, repeat = (random.integers(top, size=n) for top in (len(classes), n, random.integers(1, 3)))
        positive, logits = random.choice(["a", None]), 50 * random.integers(2, size=(2, n, len(classes)))
        first, second = (
            Predictions(classes, positive, label, p.argmax(axis=1), p, group, repeat) for p in softmax(logits, axis=2)
        )
        result = summarise(first, every_figure)
        found = [(result[name], *ends) for name, ends in result["intervals"].items() if ends]
        for value, low, high in [*found, *filter(None, paired_difference(first, second).values())]:
            assert -1 <= low <= value <= high <= 1
            assert high - low > 0.05


def simulate(random, groups, size, patient_effect, skill=1.5):
    group = np.arange(groups).repeat(size)
    evidence = skill + patient_effect * random.normal(size=groups)[group] + random.normal(size=len(group))
    return binary(group % 2, expit(evidence * (2 * (group % 2) - 1)), group)


@pytest.mark.slow
@pytest.mark.usefixtures("fewer_resamples")
@pytest.mark.parametrize(("groups", "size", "patient_effect"), [(8, 40, 0.8), (30, 8, 0.8), (150, 1, 0)])
def test_intervals_cover_the_truth_about_95_times_in_100(groups, size, patient_effect):
    random = np.random.default_rng(0)
    truth = figures(simulate(random, 400_000, 1, patient_effect), np.ones((1, 400_000)))
    trials = [summarise(simulate(random, groups, size, patient_effect))["intervals"] for _ in range(300)]
    coverage = {name: np.mean([t[name][0] <= value <= t[name][1] for t in trials]) for name, (value,) in truth.items()}
    print({name: round(float(value), 3) for name, value in coverage.items()})
    assert min(coverage.values()) > 0.9
    assert coverage["accuracy"] < 0.995


def two_models(random, groups, slices=1, patient_effect=0, skills=(1, 1.5), unshared=0.5, bias=0, has_positive=True):
    """Two models' predictions on `groups` patients of each class. The second has a `bias` for the last class."""
    classes = list("abc"[: len(groups)])
    group = np.arange(sum(groups)).repeat(slices)
    label = np.arange(len(classes)).repeat(groups)[group]

    def noise():
        of_patient, of_slice = (random.normal(size=(n, len(classes))) for n in (sum(groups), len(group)))
        return (patient_effect * of_patient[group] + of_slice) / np.sqrt(2)

    def model(skill, bias):
        logits = np.sqrt(1 - unshared**2) * shared + unshared * noise() + skill * np.eye(len(classes))[label]
        logits[:, -1] += bias
        probability = softmax(2 * logits, axis=1)
        positive = classes[-1] if has_positive else None
        return Predictions(classes, positive, label, probability.argmax(axis=1), probability, group)

    shared = noise()
    return model(skills[0], 0), model(skills[1], bias)


SCARCE = {
    "60 and 1 images": {"groups": (60, 1)},
    "60 and 2 images": {"groups": (60, 2)},
    "60 and 3 images": {"groups": (60, 3), "skills": (0.5, 1)},
    "60 and 5 images": {"groups": (60, 5)},
    "4 and 3 images": {"groups": (4, 3)},
    "10 and 10 images, nearly all right": {"groups": (10, 10), "skills": (1.8, 2.2)},
    "10 and 10 images, models nearly identical": {"groups": (10, 10), "skills": (0.8, 1), "unshared": 0.05},
    "20 and 20 images, about one positive call": {"groups": (20, 20), "bias": -3},
    "40 and 2 images, no positive class": {"groups": (40, 2), "has_positive": False},
    "30, 30 and 2 images": {"groups": (30, 30, 2)},
    "10 and 1 patients": {"groups": (10, 1), "slices": 20, "patient_effect": 1.5, "skills": (1.5, 2.5)},
    "10 and 2 patients": {"groups": (10, 2), "slices": 20, "patient_effect": 0.8},
    "10 and 3 patients, slices alike": {"groups": (10, 3), "slices": 20, "patient_effect": 3, "skills": (2, 3.5)},
    "5 and 5 patients, slices alike": {"groups": (5, 5), "slices": 20, "patient_effect": 3, "skills": (3, 4)},
    "8, 8 and 2 patients": {"groups": (8, 8, 2), "slices": 20, "patient_effect": 1.5, "skills": (1.5, 2.5)},
}


def share_held(ends, truth):
    """Among the intervals that are defined."""
    return float(np.mean([low <= truth <= high for *_, low, high in filter(None, ends)]))


@pytest.mark.slow
@pytest.mark.usefixtures("fewer_resamples")
@pytest.mark.parametrize("case", SCARCE)
def test_scarce_evidence_widens_intervals_until_they_hold(case):
    random, design = np.random.default_rng(0), SCARCE[case]
    population = np.array(design["groups"]) * (200_000 // sum(design["groups"]))
    before, after = (
        every_figure(model, np.ones((1, population.sum())))
        for model in two_models(random, **design | {"groups": population, "slices": 1})
    )
    pairs = [two_models(random, **design) for _ in range(200)]
    singles = [summarise(second, every_figure)["intervals"] for _, second in pairs]
    differences = [paired_difference(*pair) for pair in pairs]
    single = {name: share_held([one[name] for one in singles], after[name][0]) for name in after}
    paired = {name: share_held([one[name] for one in differences], (after[name] - before[name])[0]) for name in METRICS}
    for kind, coverage in (("figures", single), ("differences", paired)):
        print(f"\n{case}, {kind}:", {name: round(share, 3) for name, share in coverage.items()})
    assert min(*single.values(), *paired.values()) >= 0.9


@pytest.mark.slow
@pytest.mark.usefixtures("fewer_resamples")
def test_40_images_have_the_power_to_tell_a_good_model_from_guessing():
    random = np.random.default_rng(0)
    pairs = [two_models(random, (20, 20), skills=(0, 1.3), unshared=1) for _ in range(200)]
    higher = np.mean([paired_difference(*pair)["balanced_accuracy"].low > 0 for pair in pairs])
    above_chance = np.mean([summarise(model)["intervals"]["balanced_accuracy"][0] > 0.5 for _, model in pairs])
    print({"higher": higher, "above chance": above_chance})
    assert min(higher, above_chance) > 0.9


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
@pytest.mark.usefixtures("fewer_resamples")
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
