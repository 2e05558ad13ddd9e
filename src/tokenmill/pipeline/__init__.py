"""`build` and `convert`: units of work, resuming, and where the units run."""
