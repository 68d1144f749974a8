"""The figures of a predicted number, and the margin of its interval."""

import numpy as np
import pytest
from sklearn.metrics import mean_absolute_error, r2_score, root_mean_squared_error

from chestlab.experiments.metrics.number_predictions import NumberPredictions


def simulated(random, patients, images=1, noise=1.0):
    """Errors are normal with that spread, and mostly the patient's own."""
    group = np.arange(patients).repeat(images)
    label = random.normal(-20, 3, patients)[group]
    predicted = label + noise * (0.96 * random.normal(size=patients)[group] + 0.28 * random.normal(size=len(group)))
    return NumberPredictions(["score"], label, predicted, predicted - 1, predicted + 1, group)


def test_the_figures_are_those_of_scikit_learn():
    one = simulated(np.random.default_rng(0), 50, 2)
    scores, pair = one.scores(), (one.label, one.predicted)
    expected = mean_absolute_error(*pair), root_mean_squared_error(*pair), r2_score(*pair)
    assert (scores.mae, scores.rmse, scores.r2) == pytest.approx(expected)
    assert scores.median_mae == pytest.approx(mean_absolute_error(one.label, one.as_median().predicted))
    assert (scores.coverage, scores.interval_width) == pytest.approx(((one.errors <= 1).mean(), 2))
    assert (scores.n, scores.groups, len(one.pooled("group").label)) == (100, 50, 50)


@pytest.mark.parametrize(("patients", "images"), [(12, 1), (20, 8), (300, 2)])
def test_the_margin_holds_nine_in_ten_new_values(patients, images):
    random = np.random.default_rng(0)
    new = simulated(random, 20_000).errors
    held = [(new <= simulated(random, patients, images).conformal_margin()).mean() for _ in range(400)]
    assert 0.89 < np.mean(held) < 0.935


def test_the_interval_of_the_error_allows_for_patients_with_many_images():
    random = np.random.default_rng(0)
    low, high = np.transpose([simulated(random, 20, 6).scores().intervals["mae"] for _ in range(100)])
    true_error = np.sqrt(2 / np.pi)
    assert 0.89 <= ((low < true_error) & (true_error < high)).mean() < 1


def test_a_paired_difference_tells_a_worse_model_from_an_equal_one():
    first, worse = (simulated(np.random.default_rng(0), 60, noise=noise) for noise in (1, 1.2))
    equal = first.but(predicted=first.label + np.random.default_rng(1).normal(size=60))
    assert first.difference_to(worse)["mae"].low > 0
    assert not first.difference_to(equal)["mae"].is_clear


def test_one_patient_has_figures_but_no_intervals():
    one = simulated(np.random.default_rng(0), 1, 3)
    assert (one.scores().r2, one.scores().intervals["mae"], one.difference_to(one)["mae"]) == (None, None, None)
