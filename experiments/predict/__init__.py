"""Using a stored model on new files, and exporting it."""
