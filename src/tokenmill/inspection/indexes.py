"""Reading a split's indexes in full. Opening it looks at their ends and a few entries only."""

from collections.abc import Iterator, Mapping

import numpy as np

from tokenmill import storage
from tokenmill.formats import sidecar
from tokenmill.store.columns import Column, FileColumn
from tokenmill.store.split import END, Split

_CHUNK = 1 << 18
_MEGATRON_COUNTS, _MEGATRON_HEADER = 18, 34
_FORAGER_INDEX = "index/sample_locations.bin"


def _disorder(ends: Column, unit: str, tokens: int, longest: int | None = None) -> Iterator[str]:
    previous = 0
    for first in range(0, len(ends), _CHUNK):
        values = ends.read(first, min(first + _CHUNK, len(ends))).astype(np.int64)
        lengths = np.diff(values, prepend=previous)
        wrong = np.flatnonzero((lengths < 0) | (lengths > (longest or tokens)) | (values > tokens))
        if len(wrong):
            yield f"the index gives {unit} {first + wrong[0]:,} a length of {lengths[wrong[0]]:,} tokens"
            return
        previous = int(values[-1])
    if previous != tokens:
        yield f"the index of {unit}s ends at token {previous:,} of {tokens:,}"


def _megatron(path: str, itemsize: int) -> Iterator[str]:
    """Megatron goes by the lengths, and our reader by the starts."""
    count, bounds = FileColumn(path, END, 2, _MEGATRON_COUNTS).read(0, 2).tolist()
    lengths = FileColumn(path, np.dtype("<i4"), count, _MEGATRON_HEADER)
    starts = FileColumn(path, END, count, _MEGATRON_HEADER + 4 * count)
    position = 0
    for number, (some_lengths, some_starts) in enumerate(
        zip(lengths.chunks(_CHUNK), starts.chunks(_CHUNK), strict=True)
    ):
        expected = position + np.append(0, np.cumsum(some_lengths, dtype=np.int64) * itemsize)
        wrong = np.flatnonzero((some_starts != expected[:-1]) | (some_lengths < 0))
        if len(wrong):
            yield f"its lengths and starts disagree at sequence {number * _CHUNK + wrong[0]:,}"
            return
        position = int(expected[-1])
    if any(_disorder(FileColumn(path, END, bounds, _MEGATRON_HEADER + 12 * count), "document", count)):
        yield f"its document bounds do not rise to its {count:,} sequences"


def _forager(path: str, size: int) -> Iterator[str]:
    index = FileColumn(path, END, size // END.itemsize)
    row_bytes = int(index.read(2, 3)[0])
    previous = np.array([0, -row_bytes, row_bytes])
    for number, chunk in enumerate(index.chunks(3 * _CHUNK)):
        entries = chunk.reshape(-1, 3)
        file_steps, offset_steps, _ = np.diff(entries, axis=0, prepend=[previous]).T
        follows = np.where(
            file_steps == 0, offset_steps == row_bytes, (file_steps > 0) & (entries[:, 1] == 0)
        )
        wrong = np.flatnonzero(~follows | (entries[:, 2] != row_bytes))
        if len(wrong):
            yield f"row {number * _CHUNK + wrong[0]:,} does not follow the one before it"
            return
        previous = entries[-1]


def index_faults(folder: str, sizes: Mapping[str, int], data: Split) -> list[tuple[str | None, str]]:
    """Each fault, with its file where that is known."""
    faults: list[tuple[str | None, str]] = []
    for name, size in sizes.items():
        path = storage.join(folder, name)
        if name.endswith(".idx"):
            faults += [(name, problem) for problem in _megatron(path, data.tokens.dtype.itemsize)]
        elif name.endswith(_FORAGER_INDEX):
            faults += [(name, problem) for problem in _forager(path, size)]
    if faults:
        return faults
    for ends, unit, longest, suffix in (
        (data.ends, "document", None, sidecar.DOCUMENTS),
        (data.row_ends, "row", data.row_len, sidecar.ROWS),
    ):
        if ends is not None:
            file = next((name for name in sizes if name.endswith(suffix)), None)
            faults += [(file, problem) for problem in _disorder(ends, unit, len(data.tokens), longest)]
    return faults
