"""Classical heads for extracted features. NumPy and scikit-learn only."""

from chestlab.heads.elm import ELMClassifier, SNNClassifier
from chestlab.heads.regression import ELMRegressor, RidgeRegressor, SNNRegressor
from chestlab.heads.relieff import ReliefFSelector

__all__ = ["ELMClassifier", "ELMRegressor", "ReliefFSelector", "RidgeRegressor", "SNNClassifier", "SNNRegressor"]
