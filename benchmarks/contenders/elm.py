"""Fitting 1,000 tanh units to 20,000 x 2,048 generated float32 features. They come standardised, as the peers need."""

import time
from collections.abc import Callable

import numpy as np

from benchmarks.workload import Workload

ROWS, HELD_OUT, FEATURES, HIDDEN = 20_000, 4_000, 2_048, 1_000

Predict = Callable[[np.ndarray], np.ndarray]


def _measure(fit: Callable[[np.ndarray, np.ndarray], Predict]) -> dict[str, float]:
    """Like a network's, the features are many noisy views of a few factors."""
    random = np.random.default_rng(0)
    factors = random.standard_normal((ROWS + HELD_OUT, 32), np.float32)
    labels = (factors[:, 0] + factors[:, 1] + 0.3 * random.standard_normal(len(factors)) > 0).astype(int)
    features = factors @ random.standard_normal((32, FEATURES), np.float32)
    features += 4 * random.standard_normal(features.shape, np.float32)
    features /= features.std(axis=0)
    fit(features[:2000], labels[:2000])
    started = time.perf_counter()
    predict = fit(features[:ROWS], labels[:ROWS])
    seconds = time.perf_counter() - started
    accuracy = float(np.mean(predict(features[ROWS:]) == labels[ROWS:]))
    return {"images_per_second": ROWS / seconds, "seconds": seconds, "accuracy": accuracy}


def ours(workload: Workload) -> dict[str, float]:
    from chestlab.heads import ELMClassifier

    return _measure(lambda features, labels: ELMClassifier(HIDDEN, random_state=0).fit(features, labels).predict)


def pyrcn(workload: Workload) -> dict[str, float]:
    from pyrcn.extreme_learning_machine import ELMClassifier

    options = {"hidden_layer_size": HIDDEN, "input_scaling": FEATURES**-0.5, "alpha": 1.0}
    return _measure(lambda features, labels: ELMClassifier(**options).fit(features, labels).predict)


def hpelm(workload: Workload, precision: str = "double") -> dict[str, float]:
    from hpelm import ELM

    def fit(features: np.ndarray, labels: np.ndarray) -> Predict:
        model = ELM(FEATURES, 2, precision=precision, norm=1.0)
        # Its own weights are three times as large, which costs it accuracy.
        weights = np.random.default_rng(0).standard_normal((FEATURES, HIDDEN)) / np.sqrt(FEATURES)
        model.add_neurons(HIDDEN, "tanh", weights)
        model.train(features, np.eye(2)[labels], "c")
        return lambda new: model.predict(new).argmax(axis=1)

    return _measure(fit)


def hpelm_single(workload: Workload) -> dict[str, float]:
    return hpelm(workload, "single")
