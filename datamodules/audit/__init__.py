"""Checks of a data set, for before any GPU time is spent."""
