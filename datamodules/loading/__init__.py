"""The DataModules, and all that turns decoded images into batches."""
