"""The processes of a run: starting them, connecting them, and training several runs at the same time."""
