import numpy as np
import pytest
from scipy.special import softmax
from sklearn.datasets import load_digits, make_classification
from sklearn.linear_model import Ridge
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.utils.estimator_checks import check_estimator

from chestlab.heads import ELMClassifier, ReliefFSelector, SNNClassifier
from chestlab.heads.calibration import fit_balanced_calibration, fit_logit_scale
from chestlab.heads.elm import ACTIVATIONS
from chestlab.heads.pipeline import HeadSettings, as_layers, build_head
from chestlab.heads.ridge import ScoredRows, solve_ridge

both = pytest.mark.parametrize("head", [ELMClassifier, SNNClassifier])


@both
def test_passes_scikit_learns_checks(head):
    results = check_estimator(head(n_hidden=200), on_skip=None, on_fail=None)
    assert len(results) > 40
    assert [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"] == []


@both
def test_defaults_reach_93_percent_on_unscaled_digits(head):
    assert cross_val_score(head(random_state=0), *load_digits(return_X_y=True)).mean() > 0.93


@both
def test_probabilities_are_calibrated_on_new_noisy_data(head):
    random = np.random.default_rng(0)
    X = random.normal(size=(4500, 10))
    y = 1.5 * X[:, 0] - X[:, 1] > random.logistic(size=4500)
    probability = head(random_state=0).fit(X[:500], y[:500]).predict_proba(X[500:])
    correct, confidence = probability.argmax(axis=1) == y[500:], probability.max(axis=1)
    for part in np.array_split(np.argsort(confidence), 3):
        assert confidence[part].mean() == pytest.approx(correct[part].mean(), abs=0.05)


def test_only_the_snn_has_an_output_bias():
    X, y = make_classification(100, weights=[0.8], random_state=0)
    assert not ELMClassifier(20, random_state=0).fit(X, y).output_bias_.any()
    assert SNNClassifier(20, random_state=0).fit(X, y).output_bias_.all()


@both
def test_singular_and_badly_scaled_input_is_solved(head):
    X, y = make_classification(40, 4, n_redundant=0, class_sep=3, random_state=0)
    X = np.tile(np.column_stack([X * 1e9, X * 1e-9, np.ones(40)]), (3, 1))
    assert head(300, random_state=0).fit(X, np.tile(y, 3)).score(X[:40], y) == 1


@both
@pytest.mark.parametrize("n_features", [4, 200])
def test_float32_gives_float64s_probabilities(head, n_features):
    X, y = make_classification(6000, n_features, n_redundant=0, flip_y=0.1, shift=1000.0, random_state=0)
    X = X.astype(np.float32)
    single, double = (
        head(300, random_state=0).fit(X[:5000].astype(dtype), y[:5000]).predict_proba(X[5000:])
        for dtype in (np.float32, np.float64)
    )
    assert np.abs(single - double).mean() < 0.01
    assert log_loss(y[5000:], single) == pytest.approx(log_loss(y[5000:], double), abs=0.005)


def test_probabilities_stay_calibrated_where_only_a_draw_of_rows_is_left_out():
    random = np.random.default_rng(0)
    X = random.normal(size=(20000, 10))
    y = 1.5 * X[:, 0] - 2.5 > random.logistic(size=20000)
    probability = SNNClassifier(100, random_state=0).fit(X[:10000], y[:10000]).predict_proba(X[10000:])
    assert probability[:, 1].mean() == pytest.approx(y[10000:].mean(), abs=0.02)


def test_balanced_class_weights_raise_the_rare_class_recall():
    X, y = make_classification(3000, weights=[0.93], class_sep=0.5, random_state=0)
    plain, balanced = (
        ELMClassifier(100, class_weight=weights, random_state=0).fit(X[:1500], y[:1500]).predict(X[1500:])
        for weights in (None, "balanced")
    )
    assert balanced[y[1500:] == 1].mean() > plain[y[1500:] == 1].mean() + 0.2


@pytest.mark.parametrize("fit_intercept", [False, True])
def test_leave_one_out_equals_refitting(fit_intercept):
    random = np.random.default_rng(0)
    X, Y, weight = random.normal(size=(12, 5)), random.normal(size=(12, 2)), random.uniform(0.2, 1, 12)
    solution = solve_ridge(X, Y, weight, ScoredRows(np.arange(12), weight, weight), 0.7, fit_intercept)
    for row in range(12):
        rest = np.arange(12) != row
        refit = Ridge(0.7, fit_intercept=fit_intercept).fit(X[rest], Y[rest], weight[rest])
        np.testing.assert_allclose(solution.left_out[row], refit.predict(X[[row]])[0])


def test_logit_scale_undoes_overconfidence():
    random = np.random.default_rng(0)
    logits = random.normal(size=(5000, 3)) * 2
    target = (logits + random.gumbel(size=logits.shape)).argmax(axis=1)
    assert fit_logit_scale(4 * logits, target) == pytest.approx(0.25, rel=0.08)


@pytest.mark.filterwarnings("ignore:FastICA did not converge")
@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("classifier", ["elm", "snn", "linear"])
@pytest.mark.parametrize("reducer", ["none", "pca", "ica", "relieff"])
def test_plain_layers_equal_the_pipeline(reducer, classifier, n_classes):
    X, y = make_classification(90, 10, n_informative=4, n_classes=n_classes, shift=3.0, random_state=0)
    head = build_head(HeadSettings(reducer=reducer, classifier=classifier, hidden=30), seed=0).fit(X, y)
    values = X
    for layer in as_layers(head):
        values = ACTIVATIONS.get(layer.activation, np.asarray)(values @ layer.weights + layer.bias)
    np.testing.assert_allclose(softmax(values, axis=1), head.predict_proba(X), atol=1e-8)


def test_relieff_finds_the_informative_features_among_twelve_classes_and_keeps_no_rows():
    random = np.random.default_rng(0)
    y = np.arange(240) % 12
    X = random.normal(size=(240, 6))
    X[:, 1] += 3 * (y % 4)
    X[:, 4] += 3 * (y // 4)
    X[:, 0] = 0
    selector = ReliefFSelector(2, random_state=0).fit(X, y)
    assert selector.get_support(indices=True).tolist() == [1, 4]
    assert max(np.size(value) for value in vars(selector).values()) == 6


def test_works_in_a_grid_search():
    X, y = load_digits(n_class=4, return_X_y=True)
    search = GridSearchCV(build_head(HeadSettings(hidden=50), seed=0), {"pca__n_components": [1, 8]}, cv=2)
    assert search.fit(X, y).best_params_ == {"pca__n_components": 8}


@pytest.mark.parametrize("bad", [{"n_hidden": 0}, {"alpha": -1.0}, {"activation": "swish"}])
def test_a_bad_parameter_is_named(bad):
    with pytest.raises(ValueError, match=next(iter(bad))):
        ELMClassifier(**bad).fit(*make_classification(random_state=0))


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("path", ["sklearn.neural_network.MLPClassifier", "sklearn.linear_model.LogisticRegression"])
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_a_users_estimator_is_stored_as_layers_with_its_own_probabilities(path, classes):
    features, labels = make_classification(90, n_informative=5, n_classes=classes, random_state=0)
    head = build_head(HeadSettings(classifier=path, components=6), 0).fit(features, labels)
    values = features
    for layer in as_layers(head):
        values = values @ layer.weights + layer.bias
        values = values.clip(0) if layer.activation == "relu" else values
    np.testing.assert_allclose(softmax(values, axis=1), head.predict_proba(features), atol=1e-6)


def test_a_nearly_dead_feature_or_one_absurd_score_does_not_upset_the_rest():
    random, target = np.random.default_rng(0), np.arange(100) % 2
    features = random.normal(size=(100, 5)) + target[:, None]
    features[:, 0] *= 1e-7
    head = build_head(HeadSettings(reducer="none", classifier="linear"), 0).fit(features, target)
    assert abs(head.decision_function([[0.01, 0, 0, 0, 0]])[0]) < 10

    scores = np.c_[-features[:, 1], features[:, 1]]
    usual = fit_balanced_calibration(scores, target, np.ones(100))
    scores[1] = [-5e4, 5e4]
    scale, shift = fit_balanced_calibration(scores, target, np.ones(100))
    assert (scale, shift[1]) == pytest.approx((usual[0], usual[1][1]), abs=0.1)
