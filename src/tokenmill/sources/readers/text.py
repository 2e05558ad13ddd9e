"""Text and Markdown: a document a file, or one between delimiters."""

from collections.abc import Iterator

import numpy as np

from tokenmill.options import ReadOptions
from tokenmill.sources.batch import Batch, from_column, join_texts, offsets_of, refusal
from tokenmill.sources.readers.base import Reader
from tokenmill.sources.streams import LF, find_byte, whole_records
from tokenmill.sources.types import FileLayout, InputFile


def _read(
    blocks: Iterator[bytes], layout: FileLayout, source: InputFile, options: ReadOptions, run_bytes: int
) -> Iterator[Batch]:
    delimiter = options.delimiter or b""
    is_empty = True
    # Splitting makes a Python object of each document, so the runs are short.
    runs = whole_records(
        _with_line_feeds(blocks), delimiter, min(run_bytes, 1 << 20), options.max_document_bytes
    )
    for line, run in runs:
        is_empty = False
        if run is None:
            yield refusal(line, layout, options)
            if not delimiter:
                return
        elif not delimiter:
            yield from_column(join_texts([run]), np.array([line]), options)
        else:
            documents = run.split(delimiter)
            texts = join_texts(documents if documents[-1] else documents[:-1])
            starts = offsets_of(texts)[:-1] + len(delimiter) * np.arange(len(texts))
            lines = line + np.searchsorted(find_byte(np.frombuffer(run, np.uint8), LF), starts)
            yield from_column(texts, lines, options)
    if is_empty and not delimiter:
        yield from_column(join_texts([b""]), np.array([1]), options)


def _with_line_feeds(blocks: Iterator[bytes]) -> Iterator[bytes]:
    carried = b""
    for block in blocks:
        data = carried + block
        carried = b"\r" if data.endswith(b"\r") else b""
        yield data.removesuffix(carried).replace(b"\r\n", b"\n")
    yield carried


READER = Reader(suffixes={"text": (".txt", ".text", ".md", ".markdown", ".mdx", ".rst")}, read=_read)
