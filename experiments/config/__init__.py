"""The settings of a run, which are merged from the recipe, its profile and the command line, and then validated."""
