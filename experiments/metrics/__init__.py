"""Tables of predictions, their metrics with intervals, and the verdict."""
