"""`train` and `sweep`: a run, from its settings to its evidence."""
