"""The commands other than `run`, `study` and `predict`, one to a file."""
