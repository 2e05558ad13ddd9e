"""The bounds of best-fit rows, kept beside a format that pads its rows and has no place for them.

`SPLIT.row_ends` and `SPLIT.document_ends` each hold one 64-bit end a span, in tokens, padding not counted.
"""

import posixpath
from dataclasses import replace

from tokenmill.dataset.columns import Column, FileColumn
from tokenmill.dataset.split import END, Split
from tokenmill.dataset.views import Progression, Rearranged
from tokenmill.formats.base import Format, OutputSplit, Shard, SplitFiles
from tokenmill.formats.indexes import checked_bounds
from tokenmill.formats.probing import damaged
from tokenmill.storage.writer import Sink

ROWS, DOCUMENTS = ".row_ends", ".document_ends"


def _columns(format: Format, target: OutputSplit, first: Shard) -> dict[str, Column]:
    if target.data.row_ends is None or not format.pads_rows:
        return {}
    stem = posixpath.join(posixpath.dirname(format.shard_names(target, first)[0]), target.name)
    columns = {stem + ROWS: target.data.row_ends, stem + DOCUMENTS: target.data.ends}
    return {name: column for name, column in columns.items() if column is not None}


def names(format: Format, target: OutputSplit, first: Shard) -> list[str]:
    return list(_columns(format, target, first))


def write(format: Format, target: OutputSplit, first: Shard, sink: Sink) -> None:
    for name, column in _columns(format, target, first).items():
        with sink.file(name) as file:
            for ends in column.chunks():
                file.write(ends.astype(END))


def without_padding(files: SplitFiles, stored: Split) -> Split:
    """Return the split that `stored`, with its padding, was written from."""

    def column(name: str) -> Column:
        count, rest = divmod(files.sizes[name], END.itemsize)
        if rest or not count:
            damaged(files, name, f"its {files.sizes[name]:,} bytes are no list of bounds")
        return FileColumn(files.pinned[name], END, count)

    name = files.named(ROWS)[0]
    row_ends = column(name)
    width = stored.row_len or len(stored.tokens) // len(row_ends)
    if width * len(row_ends) != len(stored.tokens):
        damaged(files, name, f"its {len(row_ends):,} rows are not the {len(stored.tokens):,} stored tokens")
    total = int(row_ends.read(len(row_ends) - 1, len(row_ends))[0])
    row_ends, ends = checked_bounds(files.pinned[name], row_ends, "row", total, width), None
    for name in files.named(DOCUMENTS)[:1]:
        ends = checked_bounds(files.pinned[name], column(name), "document", total)
    starts = Progression(0, width, len(row_ends))
    return replace(
        stored,
        tokens=Rearranged(stored.tokens, starts, row_ends),
        mask=None if stored.mask is None else Rearranged(stored.mask, starts, row_ends),
        ends=ends,
        row_ends=row_ends,
        row_len=width,
        seq_len=stored.seq_len or width - 1,
    )
