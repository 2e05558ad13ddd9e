"""A ledger for documents that are tokenized already: an earlier dataset's, or the sources of `convert`."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tokenmill import progress, storage
from tokenmill.dataset.blocks import cut_points, read_blocks
from tokenmill.dataset.columns import Array, FileColumn
from tokenmill.dataset.split import Split
from tokenmill.decontamination import MATCH
from tokenmill.decontamination.index import ItemIndex
from tokenmill.packing.select import CHUNK_DOCUMENTS
from tokenmill.pipeline.checkpoint import Shared, run_once
from tokenmill.pipeline.executor import Runner
from tokenmill.pipeline.select.dedup import hash_tokens
from tokenmill.storage.writer import Sink, Written
from tokenmill.tokenizer.decoding import Decoder
from tokenmill.tokenizer.texts import Texts

RANGE_TOKENS = 1 << 24
_LINE = np.dtype([("tokens", "<i8"), ("token_hash", "<u8", 2), ("match", MATCH)])


@dataclass(frozen=True)
class StoredDocuments:
    data: Split  # with bounds, and any separator after each document
    eod: int | None
    bos: int | None
    search: tuple[Decoder, ItemIndex] | None = None


@dataclass(frozen=True)
class _Record:
    files: list[Written]


def _write_ledger(documents: StoredDocuments, folder: str, name: str, edges: tuple[int, int]) -> _Record:
    with (sink := Sink(folder, read_back=True)).file(name) as file:
        for block in read_blocks(documents.data, "documents", *edges):
            assert block.ends is not None
            lines = np.zeros(len(block.ends), _LINE)
            lines["tokens"] = np.diff(block.ends, prepend=0)
            lines["token_hash"] = hash_tokens(block.tokens, block.ends, documents.eod, documents.bos)
            if documents.search:
                decoder, index = documents.search
                text = decoder.decode(block.tokens)
                lines["match"] = index.find(Texts(text.data, text.offsets[np.append(0, block.ends)]))
            file.write(lines)
    return _Record(sink.written)


def _run_range(shared: Shared[StoredDocuments], folder: str, label: str, edges: tuple[int, int]) -> _Record:
    name = f"{label}.{edges[0]}"
    write = functools.partial(_write_ledger, shared.get(), folder, f"{name}.ledger", edges)
    return run_once(storage.join(folder, name), _Record, write)[0]


def read_ledger(runner: Runner, folder: str, label: str, documents: StoredDocuments) -> Iterator[Array]:
    """Yield a line for each document, in order. `folder` must be named for all that the lines depend on."""
    data, bar = documents.data, progress.current.get()
    ranges = list(pairwise(cut_points(data, "documents", 0, len(data.tokens), RANGE_TOKENS)))
    bar.begin("Comparing", len(data.tokens) * data.tokens.dtype.itemsize)
    run = functools.partial(_run_range, runner.share(folder, documents), folder, label)
    for record, (start, stop) in zip(runner.map(run, ranges), ranges, strict=True):
        (file,) = record.files
        ledger = FileColumn(storage.join(folder, file.name), _LINE, file.size // _LINE.itemsize)
        yield from ledger.chunks(CHUNK_DOCUMENTS)
        bar.advance((stop - start) * data.tokens.dtype.itemsize, stop - start)
