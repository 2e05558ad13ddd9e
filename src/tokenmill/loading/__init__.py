"""From a dataset on disk to a trainer's batches: opening, mixing, ordering and resuming."""
