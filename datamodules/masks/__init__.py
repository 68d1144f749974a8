"""Lung masks: finding and reading those of a set, making them by a rule for CT, and training on them."""
