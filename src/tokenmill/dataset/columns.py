"""One-dimensional arrays that lie in files: tokens, masks and document bounds.

Columns pickle, hold no open file, and index with 64 bits. They return fresh arrays that the caller owns.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tokenmill import storage
from tokenmill.dataset import buffers
from tokenmill.storage.memory_maps import MappedArray, read_ahead

Array = NDArray[Any]
Ints = NDArray[np.int64]

_CHUNK = 1 << 22
# Above this mean length, copying pieces one by one beats building an index for every value.
_LONG_PIECE = 96
_INDEXED_AT_ONCE = 1 << 20  # making an index takes 24 bytes a value
# Remote pieces closer than this many values are fetched in one request.
_REMOTE_GAP = 1 << 16
# A piece of a map keeps its file open.
_MAPS_AT_ONCE = 32


class Column(ABC):
    """Only `read` is required; the other methods are faster where a subclass can do better."""

    dtype: np.dtype[Any]

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, start: int, stop: int) -> Array:
        """Return values `start` to `stop`, which must lie within the column."""

    def view(self) -> Array | None:
        """Return all the values without a copy, where they lie in memory or in a local file.

        Not to be kept.
        """
        return None

    def gather(self, starts: Ints, lengths: Ints) -> Array:
        """Return the pieces that begin at `starts`, joined."""
        if (values := self.view()) is not None:
            return gather_pieces(values, starts, lengths)
        pieces = [self.read(a, a + n) for a, n in zip(starts.tolist(), lengths.tolist(), strict=True)]
        return np.concatenate(pieces) if pieces else np.empty(0, self.dtype)

    def windows(self, starts: Ints, width: int) -> Array:
        """Return pieces of one width, as a matrix."""
        if width > _LONG_PIECE and len(starts) and (values := self.view()) is not None:
            rows = buffers.empty((len(starts), width), self.dtype)
            _join([values[a : a + width] for a in starts.tolist()], rows.reshape(-1))
            return rows
        return self.gather(starts, np.full(len(starts), width)).reshape(len(starts), width)

    def take(self, indices: Ints) -> Array:
        values = self.view()
        return self.windows(indices, 1)[:, 0] if values is None else values[indices]

    def count_up_to(self, values: Ints) -> Ints:
        """Count the values of a sorted column that are at most each of `values`."""
        # NumPy would copy a whole column of any other kind.
        if (own := self.view()) is not None and own.dtype == np.int64 and own.flags.aligned:
            return np.searchsorted(own, values, side="right")
        low, high = np.zeros(len(values), np.int64), np.full(len(values), len(self))
        while (unsettled := np.flatnonzero(low < high)).size:
            middle = (low[unsettled] + high[unsettled]) // 2
            above = self.take(middle) > values[unsettled]
            high[unsettled[above]] = middle[above]
            low[unsettled[~above]] = middle[~above] + 1
        return low

    def chunks(self, size: int = _CHUNK) -> Iterator[Array]:
        for start in range(0, len(self), size):
            yield self.read(start, min(start + size, len(self)))


def ragged_index(starts: Ints, lengths: Ints) -> Ints:
    """Return every position in the given pieces, in order."""
    shifts: Ints = np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)
    return np.arange(len(shifts)) + shifts


def _join(pieces: list[Array], out: Array) -> Array:
    if len(pieces) > 1:
        read_ahead(pieces)
    return np.concatenate(pieces, out=out)


def gather_pieces(values: Array, starts: Ints, lengths: Ints) -> Array:
    if (total := int(lengths.sum())) > _LONG_PIECE * len(starts):
        stops = starts + lengths
        pieces = [values[a:b] for a, b in zip(starts.tolist(), stops.tolist(), strict=True)]
        return _join(pieces, buffers.empty((total,), values.dtype))
    if total <= _INDEXED_AT_ONCE:
        return values[ragged_index(starts, lengths)]
    cuts = np.flatnonzero(np.diff(np.cumsum(lengths) // _INDEXED_AT_ONCE)) + 1
    groups = zip(np.split(starts, cuts), np.split(lengths, cuts), strict=True)
    return np.concatenate([values[ragged_index(*group)] for group in groups])


class ArrayColumn(Column):
    """Values in memory, or in a mapped scratch file."""

    def __init__(self, values: Array) -> None:
        self._values, self.dtype = values, values.dtype

    def __len__(self) -> int:
        return len(self._values)

    def read(self, start: int, stop: int) -> Array:
        return np.array(self._values[start:stop])

    def view(self) -> Array:
        return self._values


@dataclass(frozen=True)
class Constant(Column):
    """`count` times one value."""

    value: int
    count: int
    dtype: np.dtype[Any]

    def __len__(self) -> int:
        return self.count

    def read(self, start: int, stop: int) -> Array:
        return np.full(stop - start, self.value, self.dtype)

    def gather(self, starts: Ints, lengths: Ints) -> Array:
        return self.read(0, int(lengths.sum()))


@dataclass(frozen=True)
class FileColumn(Column):
    """`count` values in a file, from byte `offset` on."""

    file: storage.File
    dtype: np.dtype[Any]
    count: int
    offset: int = 0

    def __len__(self) -> int:
        return self.count

    @property
    def path(self) -> str:
        return storage.path_of(self.file)

    def read(self, start: int, stop: int) -> Array:
        # Not through the map: mapped pages of a long sequential read would count as our memory.
        values = np.empty(stop - start, self.dtype)
        if stop > start:
            storage.read_into(
                self.file, self.offset + start * self.dtype.itemsize, values.view(np.uint8).data
            )
        return values

    @functools.cached_property
    def _mapped(self) -> MappedArray | None:
        if storage.is_remote(self.path) or not self.count:
            return None
        return MappedArray(self.file, self.dtype, self.count, self.offset)

    def view(self) -> Array | None:
        return self._mapped.values() if self._mapped else None

    def gather(self, starts: Ints, lengths: Ints) -> Array:
        return super().gather(starts, lengths) if self._mapped else gather_by_reads(self, starts, lengths)


def gather_by_reads(column: Column, starts: Ints, lengths: Ints, gap: int = _REMOTE_GAP) -> Array:
    """Gather with one `read` for each run of neighbouring pieces."""
    if not len(starts):
        return np.empty(0, column.dtype)
    order = np.argsort(starts, kind="stable")
    low, reach = starts[order], np.maximum.accumulate((starts + lengths)[order])
    begins_run = np.concatenate([[True], low[1:] > reach[:-1] + gap])
    run_low, run_high = low[begins_run], reach[np.roll(begins_run, -1)]
    runs = [column.read(a, b) for a, b in zip(run_low.tolist(), run_high.tolist(), strict=True)]
    shift = np.cumsum(run_high - run_low) - run_high
    moved = np.empty_like(starts)
    moved[order] = low + shift[np.cumsum(begins_run) - 1]
    return gather_pieces(np.concatenate(runs), moved, lengths)


def cut_pieces(starts: Ints, lengths: Ints, bounds: Column) -> tuple[Ints, Ints, Ints]:
    """Cut pieces at the ends that `bounds` lists.

    Returns, for every resulting piece, the span it lies in, its offset in that span and its length.
    """
    starts, lengths = starts[lengths > 0], lengths[lengths > 0]
    first, last = np.split(bounds.count_up_to(np.concatenate([starts, starts + lengths - 1])), 2)
    counts = last - first + 1
    spans = ragged_index(first, counts)
    span_starts, span_lengths = extents(bounds, spans)
    low = np.maximum(np.repeat(starts, counts), span_starts)
    high = np.minimum(np.repeat(starts + lengths, counts), span_starts + span_lengths)
    return spans, low - span_starts, high - low


def extents(ends: Column, indices: Ints) -> tuple[Ints, Ints]:
    """Return the start and length of the spans at `indices`, from a column of exclusive ends."""
    before, after = np.split(ends.take(np.concatenate([np.maximum(indices - 1, 0), indices])), 2)
    starts = np.where(indices > 0, before, 0).astype(np.int64)
    return starts, after.astype(np.int64) - starts


def read_bounds(ends: Column, first: int, stop: int) -> Ints:
    """Return the start of span `first`, then the end of each span up to `stop`."""
    values = ends.read(max(first - 1, 0), stop).astype(np.int64)
    return values if first else np.concatenate([[0], values])


class Joined(Column):
    """Several columns end to end. `shifts` are added to each part's values, which turns local ends global."""

    def __init__(
        self, parts: Sequence[Column], dtype: DTypeLike, shifts: Sequence[int] | None = None
    ) -> None:
        self.parts, self.dtype = tuple(parts), np.dtype(dtype)
        self._shifts = None if shifts is None else np.asarray(shifts, np.int64)
        self._is_mapped = shifts is None and all(
            isinstance(part, FileColumn) and part.dtype == self.dtype and not storage.is_remote(part.path)
            for part in parts
        )
        self._ends = np.cumsum([len(part) for part in parts], dtype=np.int64)
        self._starts = np.concatenate([[0], self._ends])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def _adopt(self, part: int, values: Array) -> Array:
        values = values.astype(self.dtype, copy=False)
        return values if self._shifts is None else values + int(self._shifts[part])

    def read(self, start: int, stop: int) -> Array:
        pieces = []
        while start < stop:
            part = int(np.searchsorted(self._ends, start, side="right"))
            base, end = int(self._starts[part]), min(stop, int(self._ends[part]))
            pieces.append(self._adopt(part, self.parts[part].read(start - base, end - base)))
            start = end
        return pieces[0] if len(pieces) == 1 else np.concatenate([np.empty(0, self.dtype), *pieces])

    def _copied(self, parts: Ints, starts: Ints, stops: Ints) -> Array:
        """Copy long pieces straight from the parts' maps. A `gather` for each part would cost more."""
        joined, at = buffers.empty((int((stops - starts).sum()),), self.dtype), 0
        wanted = list(zip(parts.tolist(), starts.tolist(), stops.tolist(), strict=True))
        for first in range(0, len(wanted), _MAPS_AT_ONCE):
            group = wanted[first : first + _MAPS_AT_ONCE]
            views: dict[int, Any] = {part: self.parts[part].view() for part in {piece[0] for piece in group}}
            pieces = [views[part][start:stop] for part, start, stop in group]
            at += len(_join(pieces, joined[at : at + sum(map(len, pieces))]))
            del views, pieces
        return joined

    def gather(self, starts: Ints, lengths: Ints) -> Array:
        if len(self.parts) == 1:
            return self._adopt(0, self.parts[0].gather(starts, lengths))
        parts, offsets, lengths = cut_pieces(starts, lengths, ArrayColumn(self._ends))
        if self._is_mapped and lengths.sum() > _LONG_PIECE * len(parts):
            filled = lengths > 0  # an empty part has no map
            return self._copied(parts[filled], offsets[filled], (offsets + lengths)[filled])
        gathered = [
            self._adopt(part, self.parts[part].gather(offsets[chosen], lengths[chosen]))
            for part, chosen in grouped(parts)
        ]
        if len(gathered) < 2:
            return gathered[0] if gathered else np.empty(0, self.dtype)
        order = np.argsort(parts, kind="stable")
        places = np.empty_like(lengths)
        places[order] = np.cumsum(lengths[order]) - lengths[order]
        return gather_pieces(np.concatenate(gathered), places, lengths)

    def windows(self, starts: Ints, width: int) -> Array:
        if len(self.parts) == 1:
            return self._adopt(0, self.parts[0].windows(starts, width))
        parts = np.searchsorted(self._ends, starts, side="right")
        straddles = starts + width > self._ends[parts]
        if self._is_mapped and width > _LONG_PIECE:
            if straddles.any():
                return super().windows(starts, width)
            offsets = starts - self._starts[parts]
            return self._copied(parts, offsets, offsets + width).reshape(-1, width)
        rows = buffers.empty((len(starts), width), self.dtype)
        for part, chosen in grouped(np.where(straddles, -1, parts)):
            if part < 0:
                rows[chosen] = super().windows(starts[chosen], width)
            else:
                local = starts[chosen] - self._starts[part]
                rows[chosen] = self._adopt(part, self.parts[part].windows(local, width))
        return rows

    def count_up_to(self, values: Ints) -> Ints:
        if self._shifts is None or not self.parts:
            return super().count_up_to(values)
        counts = np.empty(len(values), np.int64)
        parts = np.maximum(np.searchsorted(self._shifts, values, side="right") - 1, 0)
        for part, chosen in grouped(parts):
            local = self.parts[part].count_up_to(values[chosen] - self._shifts[part])
            counts[chosen] = self._starts[part] + local
        return counts


def grouped(keys: Ints) -> Iterator[tuple[int, Ints]]:
    """Yield each distinct key, ascending, with the positions that hold it."""
    order = np.argsort(keys, kind="stable")
    ordered = keys[order]
    edges = [0, *(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist(), len(keys)] if len(keys) else []
    for low, high in pairwise(edges):
        yield int(ordered[low]), order[low:high]
