"""The work behind the commands other than `run`, `study` and `predict`, with one file for each."""
