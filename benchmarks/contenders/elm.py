"""Fitting 1,000 tanh units to 20,000 x 2,048 generated float32 features. They come standardised, as the peers need."""

from collections.abc import Callable

import numpy as np

from benchmarks.workload import Workload, end_round

ROWS, HELD_OUT, FEATURES, HIDDEN = 20_000, 4_000, 2_048, 1_000

Predict = Callable[[np.ndarray], np.ndarray]


def _measure(workload: Workload, fit: Callable[[np.ndarray, np.ndarray], Predict]) -> None:
    """Like a network's, the features are many noisy views of a few factors."""
    random = np.random.default_rng(0)
    factors = random.standard_normal((ROWS + HELD_OUT, 32), np.float32)
    labels = (factors[:, 0] + factors[:, 1] + 0.3 * random.standard_normal(len(factors)) > 0).astype(int)
    features = factors @ random.standard_normal((32, FEATURES), np.float32)
    features += 4 * random.standard_normal(features.shape, np.float32)
    features /= features.std(axis=0)
    fit(features[:2000], labels[:2000])
    while True:
        started = workload.now()
        predict = fit(features[:ROWS], labels[:ROWS])
        seconds = workload.now() - started
        accuracy = float(np.mean(predict(features[ROWS:]) == labels[ROWS:]))
        end_round({"images_per_second": ROWS / seconds, "seconds": seconds, "accuracy": accuracy})


def ours(workload: Workload) -> None:
    from chestlab.heads import ELMClassifier

    _measure(workload, lambda features, labels: ELMClassifier(HIDDEN, random_state=0).fit(features, labels).predict)


def pyrcn(workload: Workload) -> None:
    from pyrcn.extreme_learning_machine import ELMClassifier

    options = {"hidden_layer_size": HIDDEN, "input_scaling": FEATURES**-0.5, "alpha": 1.0}
    _measure(workload, lambda features, labels: ELMClassifier(**options).fit(features, labels).predict)


def hpelm(workload: Workload) -> None:
    """In float32, which is faster than its default."""
    from hpelm import ELM

    def fit(features: np.ndarray, labels: np.ndarray) -> Predict:
        model = ELM(FEATURES, 2, precision="single", norm=1.0)
        # Its own weights are three times as large, which costs it accuracy.
        weights = np.random.default_rng(0).standard_normal((FEATURES, HIDDEN)) / np.sqrt(FEATURES)
        model.add_neurons(HIDDEN, "tanh", weights)
        model.train(features, np.eye(2)[labels], "c")
        return lambda new: model.predict(new).argmax(axis=1)

    _measure(workload, fit)
