"""The first stage of `convert`: existing datasets become one stream for each split."""
