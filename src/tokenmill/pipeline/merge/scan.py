"""Reading a dataset through, for what its files do not say: its highest id, and where documents end."""

import functools
from dataclasses import dataclass, replace
from itertools import pairwise

from tokenmill import progress, storage
from tokenmill.dataset.boundaries import Separator, bounds_in
from tokenmill.dataset.columns import Column, Constant, FileColumn
from tokenmill.dataset.joined import Joined
from tokenmill.dataset.split import END, Split
from tokenmill.dataset.views import Slice
from tokenmill.pipeline.checkpoint import Shared, run_once
from tokenmill.pipeline.executor import Runner
from tokenmill.storage.writer import Sink, Written

SCAN_TOKENS = 1 << 25


@dataclass(frozen=True)
class ScannedSplit:
    data: Split
    lowest: int
    highest: int
    separators: int


@dataclass(frozen=True)
class _Scan:
    folder: str
    label: str
    tokens: Column
    separator: Separator | None  # None: look for none


@dataclass
class _Record:
    files: list[Written]
    lowest: int = 0
    highest: int = 0
    separators: int = 0
    last_end: int = 0


def _read_range(scan: _Scan, start: int, stop: int) -> _Record:
    sink = Sink(scan.folder)
    record, position = _Record(sink.written), start
    with sink.file(f"{scan.label}.{start}.ends") as file:
        for tokens in Slice(scan.tokens, start, stop).chunks():
            record.lowest = min(record.lowest, int(tokens.min()))
            record.highest = max(record.highest, int(tokens.max()))
            if scan.separator is not None:
                ends = bounds_in(scan.separator, scan.tokens, position, tokens)
                file.write(ends.astype(END))
                record.separators += len(ends)
                record.last_end = int(ends.max(initial=record.last_end))
            position += len(tokens)
    return record


def _scan_range(shared: Shared[_Scan], edges: tuple[int, int]) -> _Record:
    scan = shared.get()
    stem = storage.join(scan.folder, f"{scan.label}.{edges[0]}")
    return run_once(stem, _Record, lambda: _read_range(scan, *edges))[0]


def scan(runner: Runner, folder: str, label: str, data: Split, separator: Separator | None) -> ScannedSplit:
    """Read a foreign split once.

    With a `separator`, documents end at each, and what follows the last one is a document too.
    """
    total, width = len(data.tokens), data.tokens.dtype.itemsize
    ranges = list(pairwise([*range(0, total, SCAN_TOKENS), total]))
    shared = runner.share(folder, _Scan(folder, label, data.tokens, separator))
    bar, records = progress.current.get(), []
    bar.begin("Scanning", total * width)
    for record, (start, stop) in zip(
        runner.map(functools.partial(_scan_range, shared), ranges), ranges, strict=True
    ):
        records.append(record)
        bar.advance((stop - start) * width, stop - start)
    if separator is not None:
        parts: list[Column] = [
            FileColumn(storage.join(folder, record.files[0].name), END, record.separators)
            for record in records
        ]
        parts.append(Constant(total, int(max(record.last_end for record in records) < total), END))
        data = replace(data, ends=Joined(parts, END))
    return ScannedSplit(
        data,
        lowest=min(record.lowest for record in records),
        highest=max(record.highest for record in records),
        separators=sum(record.separators for record in records),
    )
