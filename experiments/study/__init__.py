"""Variants of one recipe, repeated over seeds or folds."""
