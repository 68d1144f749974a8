"""The processes of a run: starting them, connecting them, and running several runs side by side."""
