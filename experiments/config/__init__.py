"""A run's settings: the recipe, then its profile, then the command line."""
