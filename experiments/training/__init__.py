"""The Lightning Trainer of a stage, and its callbacks."""
