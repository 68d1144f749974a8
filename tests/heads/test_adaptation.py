import numpy as np
import pytest

from chestlab.heads.adaptation import HeadRefit, SiteProfile, correct_without_labels


def site(random, ill, healthy, drift=0.0, gap=3.0):
    """The first feature tells the classes apart, and the logits are its log odds at home."""
    target = np.repeat([0, 1], [healthy, ill])
    features = random.normal(size=(len(target), 30)) + drift
    features[:, 0] += gap * (target - 0.5)
    return features, np.c_[-features[:, 0], features[:, 0]] * 1.5, target


def balanced_accuracy(logits, target):
    return np.mean([(logits.argmax(axis=1) == one)[target == one].mean() for one in (0, 1)])


@pytest.mark.parametrize("ill", [0, 3, 50, 97, 100])
def test_another_prevalence_alone_is_not_corrected(ill):
    random = np.random.default_rng(ill)
    profile, (features, logits, _) = SiteProfile.of(*site(random, 50, 50)), site(random, ill, 100 - ill)
    assert np.abs(correct_without_labels(profile, features, logits, [True, False]).shift).max() < 0.3


def test_a_drift_is_corrected_without_labels_and_better_with_them():
    random = np.random.default_rng(0)
    profile = SiteProfile.of(*site(random, 50, 50))
    (features, logits, target), unseen = site(random, 20, 20, 1.5, 2), site(random, 1000, 1000, 1.5, 2)
    without = correct_without_labels(profile, features, logits, [True, False])
    refitted, _ = HeadRefit(features, logits).fit(np.arange(40), target, np.arange(40) % 5)
    scores = [balanced_accuracy(one.apply(unseen[1], unseen[0]), unseen[2]) for one in (without, refitted)]
    assert balanced_accuracy(*unseen[1:]) + 0.08 < min(scores)


def test_a_profile_needs_enough_images_to_hide_each():
    assert SiteProfile.of(*site(np.random.default_rng(0), 4, 50)) is None
