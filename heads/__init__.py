"""Classical heads for extracted features. NumPy and scikit-learn only."""

from chestlab.heads.elm import ELMClassifier, SNNClassifier
from chestlab.heads.relieff import ReliefFSelector

__all__ = ["ELMClassifier", "ReliefFSelector", "SNNClassifier"]
