"""`show`: finding the row or document that an index names."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice, pairwise

from tokenmill.errors import TokenmillError
from tokenmill.formats import choose_split
from tokenmill.inspection.passages import Passage, read_passage
from tokenmill.inspection.subject import Subject
from tokenmill.loading.opening import cut_rows
from tokenmill.store.boundaries import Separator, document_ends
from tokenmill.store.columns import Column, read_bounds
from tokenmill.store.split import OpenedSplit, Split
from tokenmill.store.views import ClippedEnds, Progression

# What an index counts where a stream has no rows and its documents cannot be told apart.
STRETCH_TOKENS = 256


def units(data: Split) -> tuple[str, Column]:
    """What a split's files cut it into, and the end of each."""
    if data.row_ends is not None:
        return "row", data.row_ends
    if data.row_len is None and data.ends is not None:
        return "document", data.ends
    width = data.row_len or STRETCH_TOKENS
    ends = ClippedEnds(Progression(width, width, -(-len(data.tokens) // width)), len(data.tokens))
    return "row" if data.row_len else "stretch", ends


def _separated(data: Split, separator: Separator) -> Iterator[tuple[int, int]]:
    """Each document's start and end, by reading the stream from its start."""
    return pairwise(
        chain([0], (end for ends in document_ends(separator, data.tokens) for end in ends.tolist()))
    )


def in_rows(
    split: OpenedSplit,
    seq_len: int,
    row_len: int | None = None,
    pack: str | None = None,
    overlong: str = "drop",
) -> OpenedSplit:
    """Cut as `tokenmill.open` cuts it."""
    with warnings.catch_warnings(action="ignore"):  # they advise on calling `open`
        rows = cut_rows(split, seq_len, row_len, pack, overlong)
    assert rows is not None
    return replace(split, data=rows.data)


def indexed_passages(
    subject: Subject, indices: Sequence[int], seq_len: int | None, limit: int
) -> list[Passage]:
    split = subject.open(choose_split(subject.stored, None))
    split = split if seq_len is None else in_rows(split, seq_len)
    return [passage_at(split, index, limit) for index in indices]


def passage_at(split: OpenedSplit, index: int, limit: int) -> Passage:
    unit, ends = units(split.data)
    if unit == "stretch" and split.separator is not None:
        unit, span = "document", next(islice(_separated(split.data, split.separator), index, None), None)
        if span is None:
            count = sum(1 for _ in _separated(split.data, split.separator))
            raise _no_such(split, unit, index, count)
        start, stop = span
    elif index < len(ends):
        start, stop = read_bounds(ends, index, index + 1).tolist()
    else:
        raise _no_such(split, unit, index, len(ends))
    return read_passage(split, f"{split.name} {unit} {index}", start, stop, limit)


def _no_such(split: OpenedSplit, unit: str, index: int, count: int) -> TokenmillError:
    return TokenmillError(
        f"The split {split.name!r} has no {unit} {index}: it has {count:,}, counted from 0."
    )
