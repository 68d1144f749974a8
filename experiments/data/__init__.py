"""The images of a run: its split, its further sets, and what the runs behind its weights have seen."""
