"""The heads that predict a number."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.utils.estimator_checks import check_estimator

from chestlab.errors import ChestlabError
from chestlab.heads import ELMRegressor, RidgeRegressor, SNNRegressor
from chestlab.heads.elm import ACTIVATIONS
from chestlab.heads.pipeline import HeadSettings, as_layers, build_regression_head, check_storable_regressor

RANDOM = np.random.default_rng(0)
FEATURES = RANDOM.normal(size=(80, 60))
VALUES = 3 * FEATURES[:, 0] - 7 + RANDOM.normal(size=80)


@pytest.mark.parametrize("estimator", [RidgeRegressor(), ELMRegressor(40), SNNRegressor(40)])
def test_it_is_a_scikit_learn_estimator(estimator):
    check_estimator(estimator)


def test_ridge_regression_is_that_of_scikit_learn():
    ours, theirs = (kind(alpha=5).fit(FEATURES, VALUES).predict(FEATURES) for kind in (RidgeRegressor, Ridge))
    np.testing.assert_allclose(ours, theirs)


def test_copies_of_a_patient_do_not_shrink_the_penalty():
    features, noise = np.tile(FEATURES, (4, 1)), np.tile(np.random.default_rng(1).normal(size=80), 4)
    by_patient = RidgeRegressor().fit(features, noise, groups=np.tile(np.arange(80), 4))
    assert by_patient.alpha_ > 10 * RidgeRegressor().fit(features, noise).alpha_


@pytest.mark.parametrize(
    ("reducer", "classifier"),
    [("none", "linear"), ("pca", "elm"), ("relieff", "snn"), ("none", {"class_path": "sklearn.linear_model.Ridge"})],
)
def test_the_stored_layers_predict_as_the_head_does(reducer, classifier):
    settings = HeadSettings(reducer=reducer, classifier=classifier, hidden=30)
    check_storable_regressor(settings)
    head, values = build_regression_head(settings, 0).fit(FEATURES, VALUES), FEATURES
    for layer in as_layers(head, are_log_odds=False):
        values = ACTIVATIONS.get(layer.activation, np.positive)(values @ layer.weights + layer.bias)
    np.testing.assert_allclose(values[:, 0], head.predict(FEATURES))


def test_a_classifier_is_refused():
    with pytest.raises(ChestlabError, match="cannot predict a number"):
        check_storable_regressor(HeadSettings(classifier={"class_path": "sklearn.linear_model.LogisticRegression"}))
