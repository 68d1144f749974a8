"""The images of a run: their split, the further sets, and what earlier runs were trained on."""
