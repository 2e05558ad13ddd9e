"""A split made of chosen pieces of another, in a chosen order."""

from collections.abc import Iterable, Iterator

import numpy as np

from tokenmill.dataset.columns import Array, Ints, extents
from tokenmill.dataset.split import END, ORIGIN, Split
from tokenmill.dataset.spool import Spools
from tokenmill.dataset.views import Rearranged
from tokenmill.packing.shuffle import Permutation

CHUNK_DOCUMENTS = 1 << 18


class Arrangement:
    """Collects the pieces; each becomes a document of the result."""

    def __init__(self, source: Split, spools: Spools) -> None:
        self._source, self.tokens = source, 0
        self._starts, self._ends, self._origins = spools(END), spools(END), spools(ORIGIN)

    def add(self, starts: Ints, lengths: Ints, origins: Array | None) -> None:
        self._starts.append(starts)
        self._ends.append(self.tokens + np.cumsum(lengths))
        self.tokens += int(lengths.sum())
        if origins is not None:
            self._origins.append(origins)

    def finish(self) -> Split:
        source = self._source
        starts, ends, origins = self._starts.finish(), self._ends.finish(), self._origins.finish()
        return Split(
            tokens=Rearranged(source.tokens, starts, ends),
            mask=None if source.mask is None else Rearranged(source.mask, starts, ends),
            ends=ends,
            origins=None if source.origins is None else origins,
            separator_first=source.separator_first,
        )


def select(split: Split, chunks: Iterable[Ints], spools: Spools) -> Split:
    """Return the documents at the given indices."""
    assert split.ends is not None
    arrangement = Arrangement(split, spools)
    for indices in chunks:
        origins = None if split.origins is None else split.origins.take(indices)
        arrangement.add(*extents(split.ends, indices), origins)
    return arrangement.finish()


def shuffled_order(documents: int, seed: int) -> Iterator[Ints]:
    permutation = Permutation(documents, "documents", seed)
    for start in range(0, documents, CHUNK_DOCUMENTS):
        yield permutation.take(np.arange(start, min(start + CHUNK_DOCUMENTS, documents)))
