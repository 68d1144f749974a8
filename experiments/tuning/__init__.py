"""`chestlab tune`: a search for settings that never sees the test set."""
