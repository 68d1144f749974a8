"""The command line, stages, run folder, evaluation, report and tracking."""
