"""From a dataset on disk to a trainer's batches: opening, mixing, ordering and resuming."""

from tokenmill.loading.loader import Loader
from tokenmill.loading.mixture import Mixture
from tokenmill.loading.opening import open

__all__ = ["Loader", "Mixture", "open"]
