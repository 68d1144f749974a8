"""Deciding which images belong to one patient."""
