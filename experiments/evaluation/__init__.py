"""Scoring and calibrating a model on labelled images."""
