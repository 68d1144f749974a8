"""A reducer and a classifier as one Pipeline, and a fitted Pipeline as plain arrays."""

import warnings
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt
from scipy.linalg import block_diag
from sklearn.base import ClassifierMixin
from sklearn.decomposition import PCA, FastICA
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

from chestlab.component import Component
from chestlab.errors import ChestlabError
from chestlab.heads.elm import ACTIVATIONS, ELMClassifier, SNNClassifier
from chestlab.heads.regression import ELMRegressor, RidgeRegressor, SNNRegressor
from chestlab.heads.relieff import ReliefFSelector
from chestlab.settings import Settings

_NEVER = 5.0  # a logit
_ACTIVATIONS: dict[str, Any] = {"identity": np.positive, **ACTIVATIONS}


class HeadSettings(Settings):
    """The settings of a classical head: a reducer of the features, and an estimator on what it leaves."""

    reducer: Literal["none", "pca", "ica", "relieff"] = Field(
        default="pca", description="Applied to the features first"
    )
    components: PositiveInt = Field(default=4, description="How many values the reducer leaves")
    classifier: Literal["elm", "snn", "linear"] | Component = Field(
        default="elm", description="`elm`, `snn`, `linear`, or your own estimator"
    )
    hidden: PositiveInt = Field(default=1000, le=30_000, description="Random units of the ELM or SNN")
    activation: Literal["tanh", "sigmoid", "relu"] = Field(default="tanh", description="Of those units")
    alpha: PositiveFloat | Literal["auto"] = Field(
        default="auto", description="The ridge penalty for classes, or `auto`"
    )
    number_alpha: PositiveFloat | None = Field(
        default=None, description="The ridge penalty for a number; by default chosen on held-out training patients"
    )
    class_weight: Literal["balanced"] | None = Field(default=None, description="`balanced` weighs each class equally")


class Layer(NamedTuple):
    """A dense layer as arrays, which computes `activation(x @ weights + bias)`."""

    weights: np.ndarray
    bias: np.ndarray
    activation: str = "identity"


class FeatureScaler(StandardScaler):
    """A `StandardScaler` that divides by at least 1% of the features' mean standard deviation.

    Otherwise a feature that hardly varied in training would be scaled up without bound, and could decide alone.
    """

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> "FeatureScaler":
        """Learn each feature's mean and scale from `X` (n, F), and return this scaler. `y` is ignored."""
        super().fit(X, y, sample_weight)
        self.scale_: np.ndarray = self.scale_.clip(min=0.01 * np.sqrt(self.var_).mean())
        return self


def build_head(settings: HeadSettings, seed: int) -> Pipeline:
    """Return an unfitted Pipeline for classes: the reducer, a scaler and the estimator, each seeded by `seed`.

    Raises:
        ChestlabError: If the user's own estimator cannot be imported or built.
    """
    if isinstance(settings.classifier, Component):
        classifier = settings.classifier.build(random_state=seed)
    elif settings.classifier == "linear":
        inverse_penalty = 1.0 if settings.alpha == "auto" else 1 / settings.alpha
        classifier = LogisticRegression(C=inverse_penalty, class_weight=settings.class_weight, max_iter=2000)
    else:
        classifier = {"elm": ELMClassifier, "snn": SNNClassifier}[settings.classifier](
            settings.hidden,
            activation=settings.activation,
            alpha=settings.alpha,
            class_weight=settings.class_weight,
            random_state=seed,
        )
    return _pipeline(settings, classifier, seed, continuous=False)


def build_regression_head(settings: HeadSettings, seed: int) -> Pipeline:
    """Return the unfitted head for a number. Its `linear` estimator is ridge regression."""
    alpha = settings.number_alpha or "auto"
    if isinstance(settings.classifier, Component):
        regressor = settings.classifier.build(random_state=seed)
    elif settings.classifier == "linear":
        regressor = RidgeRegressor(alpha=alpha)
    else:
        regressor = {"elm": ELMRegressor, "snn": SNNRegressor}[settings.classifier](
            settings.hidden, activation=settings.activation, alpha=alpha, random_state=seed
        )
    return _pipeline(settings, regressor, seed, continuous=True)


def _pipeline(settings: HeadSettings, estimator: Any, seed: int, continuous: bool) -> Pipeline:
    reducers = {
        "none": [],
        "pca": [PCA(settings.components, random_state=seed)],
        "ica": [FastICA(settings.components, max_iter=1000, random_state=seed)],
        "relieff": [ReliefFSelector(settings.components, continuous=continuous, random_state=seed)],
    }[settings.reducer]
    # A reducer gets the features as they are: standardising first would blow nearly dead units up into outliers.
    return make_pipeline(*reducers, StandardScaler() if reducers else FeatureScaler(), estimator)


def as_layers(head: Pipeline, are_log_odds: bool = True) -> list[Layer]:
    """Return the fitted `head` as layers from features to outputs, which hold none of its training rows.

    With `are_log_odds`, a single output becomes the logits of two classes.

    Raises:
        ChestlabError: If its estimator cannot be written as layers.
    """
    transform, classifier = head[:-1].transform, head[-1]
    offset = transform(np.zeros((1, head.n_features_in_)))[0]
    reduction = Layer(transform(np.eye(head.n_features_in_)) - offset, offset)
    first, *rest = _classifier_layers(classifier) if are_log_odds else _estimator_layers(classifier)
    if reduction.weights.shape[1] < reduction.weights.shape[0]:
        return [reduction, first, *rest]
    return [Layer(reduction.weights @ first.weights, offset @ first.weights + first.bias, first.activation), *rest]


def side_by_side(heads: list[list[Layer] | None]) -> list[Layer]:
    """Join a two-class head for each finding into one head that gives every finding's log odds.

    Args:
        heads: Each finding's layers, all of one depth. A finding with None gets a constant, very low score.

    Raises:
        ChestlabError: If all are None.
    """
    if (pattern := next(filter(None, heads), None)) is None:
        raise ChestlabError("No finding has two training images with it and two without.")
    *inner, last = (layer._replace(weights=0 * layer.weights) for layer in pattern)
    silent = [*inner, last._replace(bias=np.array([_NEVER, -_NEVER]))]
    layers = []
    for depth, parts in enumerate(zip(*(head or silent for head in heads), strict=True)):
        weights = [part.weights for part in parts]
        joined = block_diag(*weights) if depth else np.hstack(weights)
        layers.append(Layer(joined, np.concatenate([part.bias for part in parts]), parts[0].activation))
    weights_of, bias, _ = layers.pop()
    return [*layers, Layer(weights_of[:, 1::2] - weights_of[:, ::2], bias[1::2] - bias[::2])]


def check_storable(settings: HeadSettings, num_classes: int) -> None:
    """Fit the user's own estimator, if `settings` has one, on made-up features of `num_classes` classes.

    Raises:
        ChestlabError: If it has no `fit`, or if it cannot be written as layers that predict as it does.
    """
    if not isinstance(settings.classifier, Component):
        return
    random, labels = np.random.default_rng(0), np.arange(40 * num_classes) % num_classes
    features = random.normal(size=(num_classes, 8))[labels] + random.normal(size=(len(labels), 8))
    estimator = settings.classifier.build(random_state=0)
    if not hasattr(estimator, "fit"):
        raise ChestlabError(f"{settings.classifier.class_path} has no `fit`. A torch module goes in network.head.")
    with warnings.catch_warnings(action="ignore"):  # about these features, not the user's
        expected = estimator.fit(features, labels).predict(features)
    for layer in _classifier_layers(estimator):
        features = _ACTIVATIONS[layer.activation](features @ layer.weights + layer.bias)
    if (features.argmax(axis=1) != expected).any():
        raise _not_storable(estimator)


def check_storable_regressor(settings: HeadSettings) -> None:
    """Try a user's estimator on made-up numbers, and raise a ChestlabError unless its layers predict as it does."""
    if not isinstance(settings.classifier, Component):
        return
    estimator, features = settings.classifier.build(random_state=0), np.random.default_rng(0).normal(size=(80, 8))
    if not hasattr(estimator, "fit") or isinstance(estimator, ClassifierMixin):
        raise ChestlabError(
            f"{settings.classifier.class_path} cannot predict a number. Use a regressor, such as Ridge."
        )
    with warnings.catch_warnings(action="ignore"):  # about these features, not the user's
        expected = estimator.fit(features, features[:, 0]).predict(features)
    for layer in _estimator_layers(estimator):
        features = _ACTIVATIONS[layer.activation](features @ layer.weights + layer.bias)
    if not np.allclose(features.ravel(), expected, atol=1e-4):
        raise _not_storable(estimator)


def _classifier_layers(classifier: Any) -> list[Layer]:
    layers = _estimator_layers(classifier)
    if len(layers[-1].bias) == 1:  # with two classes, scikit-learn keeps only the log odds
        layers[-1] = Layer(layers[-1].weights * [-0.5, 0.5], layers[-1].bias * [-0.5, 0.5])
    return layers


def _estimator_layers(classifier: Any) -> list[Layer]:
    if hasattr(classifier, "layers"):
        layers = [Layer(*layer) for layer in classifier.layers()]
    elif isinstance(classifier, ELMClassifier):
        hidden = Layer(classifier.hidden_weights_, classifier.hidden_bias_, classifier.activation)
        layers = [hidden, Layer(classifier.output_weights_, classifier.output_bias_)]
    elif hasattr(classifier, "coefs_"):  # scikit-learn's multi-layer perceptron
        activations = [classifier.activation.replace("logistic", "sigmoid")] * (len(classifier.coefs_) - 1)
        layers = list(map(Layer, classifier.coefs_, classifier.intercepts_, [*activations, "identity"]))
    elif hasattr(classifier, "coef_"):
        weights = np.atleast_2d(classifier.coef_).T
        layers = [Layer(weights, np.broadcast_to(classifier.intercept_, weights.shape[1:]))]
    else:
        raise _not_storable(classifier)
    if any(layer.activation not in _ACTIVATIONS for layer in layers):
        raise _not_storable(classifier)
    return layers


def _not_storable(estimator: Any) -> ChestlabError:
    return ChestlabError(
        f"{type(estimator).__name__} cannot be a head, because a stored model holds layers and no pickled code. "
        "Use a linear estimator or scikit-learn's MLP, or give yours a method `layers()` that returns "
        f"(weights, bias, activation) for each layer, with activations among {', '.join(_ACTIVATIONS)}."
    )
