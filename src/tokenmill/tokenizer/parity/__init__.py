"""Holding a fast engine to the reference's ids: probes, single characters, and samples of the input."""
