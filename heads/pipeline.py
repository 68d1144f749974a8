"""A reducer and a classifier as one Pipeline, and a fitted Pipeline as plain arrays."""

from typing import Literal, NamedTuple

import numpy as np
from pydantic import PositiveFloat, PositiveInt
from sklearn.decomposition import PCA, FastICA
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler

from chestlab.heads.elm import ELMClassifier, SNNClassifier
from chestlab.heads.relieff import ReliefFSelector
from chestlab.settings import Settings


class HeadSettings(Settings):
    reducer: Literal["none", "pca", "ica", "relieff"] = "pca"
    components: PositiveInt = 4
    classifier: Literal["elm", "snn", "linear"] = "elm"
    hidden: PositiveInt = 1000
    activation: Literal["tanh", "sigmoid", "relu"] = "tanh"
    alpha: PositiveFloat | Literal["auto"] = "auto"
    class_weight: Literal["balanced"] | None = None


class Layer(NamedTuple):
    """`activation(x @ weights + bias)`."""

    weights: np.ndarray
    bias: np.ndarray
    activation: str = "identity"


def build_head(settings: HeadSettings, seed: int) -> Pipeline:
    reducers = {
        "none": [],
        "pca": [PCA(settings.components, random_state=seed)],
        "ica": [FastICA(settings.components, max_iter=1000, random_state=seed)],
        "relieff": [ReliefFSelector(settings.components, random_state=seed)],
    }[settings.reducer]
    if settings.classifier == "linear":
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
    # A reducer gets the features as they are: standardising first would blow nearly dead units up into outliers.
    return make_pipeline(*reducers, StandardScaler(), classifier)


def as_layers(head: Pipeline) -> list[Layer]:
    """Layers from features to logits that equal the fitted `head` and hold none of its training rows."""
    transform, classifier = head[:-1].transform, head[-1]
    offset = transform(np.zeros((1, head.n_features_in_)))[0]
    reduction = Layer(transform(np.eye(head.n_features_in_)) - offset, offset)
    if isinstance(classifier, ELMClassifier):
        first = Layer(classifier.hidden_weights_, classifier.hidden_bias_, classifier.activation)
        rest = [Layer(classifier.output_weights_, classifier.output_bias_)]
    else:
        weights, bias = classifier.coef_.T, classifier.intercept_
        if len(bias) == 1:  # with two classes, scikit-learn keeps only the log odds
            weights, bias = weights * [-0.5, 0.5], bias * [-0.5, 0.5]
        first, rest = Layer(weights, bias), []
    if reduction.weights.shape[1] < reduction.weights.shape[0]:
        return [reduction, first, *rest]
    return [Layer(reduction.weights @ first.weights, offset @ first.weights + first.bias, first.activation), *rest]
