"""Decoded images on disk, so that each file is read once."""
