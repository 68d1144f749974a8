"""A run from its config to its folder: data, plan, resuming, and the finish."""
