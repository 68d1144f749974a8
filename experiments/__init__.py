"""Everything that turns data and modules into an experiment: settings, stages, runs, evaluation and reports."""
