"""Publishing a dataset: its card, and `push`."""
