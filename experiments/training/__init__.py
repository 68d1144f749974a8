"""The processes of a run, and the Lightning Trainer that runs on them."""
