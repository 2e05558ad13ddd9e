"""The first stage of `build`: units of input become temporary shards of tokens."""
