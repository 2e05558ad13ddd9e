"""Looking into a dataset, and checking it."""
