"""Looking into a dataset, checking it and publishing it."""
