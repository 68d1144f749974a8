"""Checking a data set for duplicates, leaks and shortcuts before any training."""
