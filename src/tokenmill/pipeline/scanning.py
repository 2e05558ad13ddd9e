"""Reading a dataset through, for what its files do not say: its highest id, and where documents end."""

import functools
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from tokenmill import storage
from tokenmill.pipeline import progress
from tokenmill.pipeline.execution import Runner
from tokenmill.pipeline.work import Shared, read_record, write_record
from tokenmill.storage.sink import Sink
from tokenmill.store.columns import Array, Column, Constant, FileColumn, Ints, Joined
from tokenmill.store.split import END, Split
from tokenmill.store.views import Slice

SCAN_TOKENS = 1 << 25


@dataclass(frozen=True)
class Scanned:
    data: Split
    lowest: int
    highest: int
    separators: int


@dataclass(frozen=True)
class _Scan:
    folder: str
    label: str
    tokens: Column
    eod: int | None  # None: look for no separators
    is_also_bos: bool


def _document_ends(scan: _Scan, tokens: Array, position: int) -> Ints:
    is_end = tokens == scan.eod
    if scan.is_also_bos:  # one that follows a separator, or nothing, opens a document
        before = not position or scan.tokens.read(position - 1, position)[0] == scan.eod
        is_end &= ~np.append(before, is_end[:-1])
    return position + np.flatnonzero(is_end) + 1


def _scan_range(shared: Shared[_Scan], edges: tuple[int, int]) -> dict[str, int]:
    scan, position = shared.get(), edges[0]
    stem = f"{scan.label}.{position}"
    if record := read_record(storage.join(scan.folder, f"{stem}.json")):
        return dict(record)
    record = {"lowest": 0, "highest": 0, "separators": 0, "last_end": 0}
    with Sink(scan.folder).file(f"{stem}.ends") as file:
        for tokens in Slice(scan.tokens, *edges).chunks():
            record["lowest"] = min(record["lowest"], int(tokens.min()))
            record["highest"] = max(record["highest"], int(tokens.max()))
            if scan.eod is not None:
                ends = _document_ends(scan, tokens, position)
                file.write(ends.astype(END))
                record["separators"] += len(ends)
                record["last_end"] = int(ends.max(initial=record["last_end"]))
            position += len(tokens)
    write_record(storage.join(scan.folder, f"{stem}.json"), record)
    return dict(record)


def scan(runner: Runner, folder: str, label: str, data: Split, eod: int | None, bos: int | None) -> Scanned:
    """With `eod`, documents end at each separator, and what follows the last one is a document too."""
    total, width = len(data.tokens), data.tokens.dtype.itemsize
    ranges = list(pairwise([*range(0, total, SCAN_TOKENS), total]))
    shared = runner.share(folder, _Scan(folder, label, data.tokens, eod, bos == eod))
    bar, records = progress.current.get(), []
    bar.begin("Scanning", total * width)
    for record, (start, stop) in zip(
        runner.map(functools.partial(_scan_range, shared), ranges), ranges, strict=True
    ):
        records.append(record)
        bar.advance((stop - start) * width, stop - start)
    if eod is not None:
        parts: list[Column] = [
            FileColumn(storage.join(folder, f"{label}.{start}.ends"), END, record["separators"])
            for record, (start, _) in zip(records, ranges, strict=True)
        ]
        parts.append(Constant(total, int(max(record["last_end"] for record in records) < total), END))
        data = replace(data, ends=Joined(parts, END))
    return Scanned(
        data,
        lowest=min(record["lowest"] for record in records),
        highest=max(record["highest"] for record in records),
        separators=sum(record["separators"] for record in records),
    )
