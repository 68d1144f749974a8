"""Carrying out a run: preparing it, running or resuming its steps, and writing its results."""
