"""The last stage of `build` and `convert`: shuffling, packing, and writing a format's files."""
