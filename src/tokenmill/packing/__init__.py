"""From document lengths to the order of documents and the plan of rows. No token is moved here."""

from tokenmill.packing.bestfit import best_fit
from tokenmill.packing.concatenation import concat
from tokenmill.packing.losses import Losses
from tokenmill.packing.permutation import Permutation

__all__ = ["Losses", "Permutation", "best_fit", "concat"]
