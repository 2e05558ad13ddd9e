"""Concat packing: the documents joined, and cut every `row_len` tokens."""

from dataclasses import replace

import numpy as np

from tokenmill.dataset.blocks import span_range
from tokenmill.dataset.columns import read_bounds
from tokenmill.dataset.joining import head
from tokenmill.dataset.split import Split
from tokenmill.packing.dropped import Dropped


def concat(split: Split, row_len: int, seq_len: int, remainder: str = "drop") -> tuple[Split, Dropped]:
    rows = replace(split, row_len=row_len, seq_len=seq_len, row_ends=None)
    drops = Dropped()
    if remainder == "drop":
        tail = len(split.tokens) % row_len
        rows = head(rows, len(split.tokens) - tail)
        lost = 0 if split.ends is None or rows.ends is None else len(split.ends) - len(rows.ends)
        drops.drop("remainder", lost, tail)
    return rows, drops


def count_cut_documents(split: Split, start: int, stop: int) -> int:
    """Count the documents that end in this range of concat rows and lie in more than one."""
    if split.ends is None or split.row_len is None or split.row_ends is not None:
        return 0
    bounds = read_bounds(split.ends, *span_range(split.ends, start, stop))
    return int(np.count_nonzero(bounds[:-1] // split.row_len < (bounds[1:] - 1) // split.row_len))
