"""Datasets in memory and on disk: columns, splits, the manifest and the fingerprint."""
