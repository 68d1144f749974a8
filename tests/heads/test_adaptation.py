import numpy as np

from chestlab.heads.adaptation import HeadRefit


def site(random, ill, healthy, drift=0.0, gap=3.0):
    """The first feature tells the classes apart, and the logits are its log odds at home."""
    target = np.repeat([0, 1], [healthy, ill])
    features = random.normal(size=(len(target), 30)) + drift
    features[:, 0] += gap * (target - 0.5)
    return features, np.c_[-features[:, 0], features[:, 0]] * 1.5, target


def balanced_accuracy(logits, target):
    return np.mean([(logits.argmax(axis=1) == one)[target == one].mean() for one in (0, 1)])


def test_a_drift_is_corrected_with_labels():
    random = np.random.default_rng(0)
    (features, logits, target), unseen = site(random, 20, 20, 1.5, 2), site(random, 1000, 1000, 1.5, 2)
    refitted, _ = HeadRefit(features, logits).fit(np.arange(40), target, np.arange(40) % 5)
    assert balanced_accuracy(refitted.apply(unseen[1], unseen[0]), unseen[2]) > balanced_accuracy(*unseen[1:]) + 0.08
