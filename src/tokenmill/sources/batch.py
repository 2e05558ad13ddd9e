"""Batches of documents, and the checks that every document passes on its way into one."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tokenmill.errors import TokenmillError
from tokenmill.options import ReadOptions
from tokenmill.sources.fields import conversation, decode, text_of
from tokenmill.sources.keys import Field
from tokenmill.sources.mapping import apply_map
from tokenmill.sources.shapes import BadRecord
from tokenmill.sources.survey import Surveyor
from tokenmill.sources.types import BATCH_BYTES, FieldSurvey, FileLayout

Positions = NDArray[np.int64]

MAX_DEPTH = 200
MANY_REJECTS = 1000
TOO_DEEP = f"it is nested more than {MAX_DEPTH} levels deep. Flatten or remove it."
# What a document costs beside its text, so that a batch of tiny ones is bounded too.
_DOCUMENT_OVERHEAD = 32
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True, slots=True)
class Reject:
    source: int
    line: int
    reason: str
    after: int  # how many of the batch's documents precede it


@dataclass(frozen=True, slots=True)
class Batch:
    texts: pa.LargeStringArray | None  # valid UTF-8 without nulls; an empty or null document is ""
    records: list[Any] | None  # instead of `texts`, for conversations
    source: NDArray[np.uint32]  # for each document, an index into its task's sources
    line: Positions  # from 1; the row, in a table
    repaired: Positions  # the documents in which a lone surrogate became U+FFFD
    rejects: tuple[Reject, ...] = ()
    line_count: int = 0  # lines consumed, where `line` counts from the start of a byte range
    size: int = 0  # about the bytes that it holds
    # Of a huge record, or of many. Such a batch is passed on at once: what follows it may take long.
    is_refusal: bool = False
    survey: FieldSurvey = FieldSurvey()

    def __len__(self) -> int:
        return len(self.line)


def too_long(options: ReadOptions) -> str:
    return (
        f"it is longer than the limit of {options.max_document_bytes:,} bytes. "
        "Raise --max-document-bytes, or split it (a text file with --text-delimiter)."
    )


class Collector:
    """Builds a batch one record at a time."""

    def __init__(self, layout: FileLayout, options: ReadOptions) -> None:
        self._layout, self._options = layout, options
        self.surveyor = Surveyor(layout, options)
        self._start()

    def _start(self) -> None:
        self.size = 0
        self._documents: list[Any] = []
        self._lines: list[int] = []
        self._repaired: list[int] = []
        self._rejects: list[Reject] = []
        self._has_repaired = False

    def add(self, record: Any, line: int, field: Field, sound_size: int | None = None) -> None:
        """Add a conversation, or the text in the record's `field`; or reject it.

        With `sound_size`, the record is known to be valid Unicode and at most that large.
        """
        self._has_repaired, before = False, self.size
        try:
            self.surveyor.add(record)
            if self._layout.mapped is not None:
                assert self._options.map is not None
                record, field, sound_size = apply_map(record, self._options.map), ("text",), None
            if self._layout.is_chat and sound_size and sound_size <= self._options.max_document_bytes:
                document, self.size = conversation(record), self.size + sound_size
            elif self._layout.is_chat:
                document = self._clean(conversation(record), 0)
            else:
                document = self._encode(text_of(record, field))
            if self.size - before > self._options.max_document_bytes:
                raise BadRecord(too_long(self._options))
        except BadRecord as error:
            self.reject(line, str(error))
            return
        if self._has_repaired:
            self._repaired.append(len(self._lines))
        self._documents.append(document)
        self._lines.append(line)
        self.size += _DOCUMENT_OVERHEAD

    @property
    def has_many_rejects(self) -> bool:
        return len(self._rejects) > MANY_REJECTS

    def reject(self, line: int, reason: str) -> None:
        self._rejects.append(Reject(0, line, reason, len(self._lines)))
        self.size += len(reason)

    def _encode(self, text: str) -> bytes:
        try:
            data = text.encode()
        except UnicodeEncodeError:
            self._has_repaired = True
            data = _SURROGATE.sub("\ufffd", text).encode()
        self.size += len(data)
        return data

    def _clean(self, value: Any, depth: int) -> Any:
        """Return a copy in which all text is valid Unicode."""
        if isinstance(value, bytes):
            value = decode(value)
        if isinstance(value, str):
            if not value.isascii():
                return self._encode(value).decode()
            self.size += len(value)
            return value
        if depth > MAX_DEPTH:
            raise BadRecord(TOO_DEEP)
        if isinstance(value, dict):
            return {self._clean(key, depth): self._clean(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list):
            return [self._clean(item, depth + 1) for item in value]
        return value

    def take(self) -> Batch:
        """Return the batch so far. The collector starts afresh."""
        is_chat = self._layout.is_chat
        batch = Batch(
            texts=None if is_chat else join_texts(self._documents),
            records=self._documents if is_chat else None,
            source=np.zeros(len(self._lines), np.uint32),
            line=np.array(self._lines, np.int64),
            repaired=np.array(self._repaired, np.int64),
            rejects=tuple(self._rejects),
            size=self.size,
            survey=self.surveyor.survey,
        )
        self._start()
        return batch


def refusal(line: int, layout: FileLayout, options: ReadOptions) -> Batch:
    """Return the batch for a record that is too long to hold."""
    collector = Collector(layout, options)
    collector.reject(line, too_long(options))
    return replace(collector.take(), is_refusal=True)


def join_texts(documents: list[bytes]) -> pa.LargeStringArray:
    # pa.array would import pandas, which takes longer than a small build.
    offsets = np.cumsum([0, *map(len, documents)], dtype=np.int64)
    return text_array(b"".join(documents), offsets)


def text_array(data: bytes | pa.Buffer, offsets: Positions) -> pa.LargeStringArray:
    """Wrap bytes as an array of strings, without checking for valid UTF-8."""
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_string(), len(offsets) - 1, buffers)


def offsets_of(texts: pa.Array) -> Positions:
    is_large = texts.type in (pa.large_string(), pa.large_binary())
    offsets = np.frombuffer(
        texts.buffers()[1], np.int64 if is_large else np.int32, texts.offset + len(texts) + 1
    )
    return offsets[texts.offset :].astype(np.int64, copy=False)


def is_utf8(texts: pa.LargeStringArray) -> bool:
    try:
        texts.validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def leaf(column: pa.Array, keys: Field) -> pa.Array:
    """Return the field within a column of structs. It is null where one above it is."""
    for key in keys:
        column = column.flatten()[column.type.get_field_index(key)]
    return column


def from_column(
    column: pa.Array, lines: Positions, options: ReadOptions, *, is_checked: bool = False
) -> Batch:
    """Make a batch of an Arrow array of any string or binary type, without a copy if it is sound."""
    if column.type not in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        if pa.types.is_dictionary(column.type):
            column = column.dictionary.cast(pa.large_binary()).take(column.indices)
        column = column.cast(pa.large_binary())
    if column.null_count:
        column = column.cast(pa.large_binary()).fill_null(b"")
    offsets = offsets_of(column)
    first, size = int(offsets[0]), int(offsets[-1] - offsets[0])
    texts = text_array(column.buffers()[2].slice(first, size) if size else b"", offsets - first)
    if np.diff(offsets).max(initial=0) <= options.max_document_bytes and (is_checked or is_utf8(texts)):
        source, size = np.zeros(len(texts), np.uint32), size + _DOCUMENT_OVERHEAD * len(texts)
        return Batch(texts, None, source, lines, np.empty(0, np.int64), size=size)
    collector = Collector(FileLayout("text"), options)
    for data, line in zip(texts.view(pa.large_binary()).to_pylist(), lines.tolist(), strict=True):
        collector.add(data, line, ())
    return collector.take()


def merge(batches: Iterable[tuple[int, Batch]]) -> Iterator[Batch]:
    """Join the small ones among (source, batch) pairs. A batch of a useful size is not copied."""
    held: list[tuple[int, Batch]] = []
    size = 0
    try:
        for source, batch in batches:
            is_alone = batch.size >= BATCH_BYTES // 4 or batch.is_refusal
            if held and (is_alone or (batch.texts is None) != (held[0][1].texts is None)):
                yield _join(held)
                held, size = [], 0
            held.append((source, batch))
            size += batch.size
            if is_alone or size >= BATCH_BYTES or len(held) >= 4096:
                yield _join(held)
                held, size = [], 0
    except TokenmillError:
        # The files before a faulty one may be all that the build needs.
        if held:
            yield _join(held)
        raise
    if held:
        yield _join(held)


def _join(parts: list[tuple[int, Batch]]) -> Batch:
    batches = [batch for _, batch in parts]
    counts = [len(batch) for batch in batches]
    starts = np.cumsum([0, *counts[:-1]]).tolist()
    texts = batches[0].texts
    if texts is not None and len(batches) > 1:
        texts = pa.concat_arrays([batch.texts for batch in batches])
    return Batch(
        texts=texts,
        records=[record for batch in batches for record in batch.records or ()] if texts is None else None,
        source=np.repeat(np.array([source for source, _ in parts], np.uint32), counts),
        line=np.concatenate([batch.line for batch in batches]),
        repaired=np.concatenate(
            [batch.repaired + start for batch, start in zip(batches, starts, strict=True)]
        ),
        rejects=tuple(
            replace(reject, source=source, after=start + reject.after)
            for (source, batch), start in zip(parts, starts, strict=True)
            for reject in batch.rejects
        ),
        line_count=sum(batch.line_count for batch in batches),
        size=sum(batch.size for batch in batches),
        survey=sum(dict.fromkeys(batch.survey for batch in batches), FieldSurvey()),
    )
