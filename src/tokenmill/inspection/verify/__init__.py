"""`verify`: whether a dataset is intact, and whether it is what its maker meant."""
