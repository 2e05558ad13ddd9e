"""The checks that every document passes on its way into a batch."""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from tokenmill.options import ReadOptions
from tokenmill.sources.batch import (
    MANY_REJECTS,
    MAX_DEPTH,
    TOO_DEEP,
    Batch,
    Positions,
    Reject,
    is_utf8,
    join_texts,
    offsets_of,
    text_array,
    too_long,
)
from tokenmill.sources.content import weight
from tokenmill.sources.fields import conversation, decode, text_of
from tokenmill.sources.keys import Field
from tokenmill.sources.mapping import apply_map
from tokenmill.sources.shapes import BadRecord
from tokenmill.sources.sieve import Verdicts, judge
from tokenmill.sources.survey import Surveyor
from tokenmill.sources.types import FieldSurvey, FileLayout

# What a document costs beside its text, so that a batch of tiny ones is bounded too.
_DOCUMENT_OVERHEAD = 32
_RECORD_OVERHEAD, _JUDGED_BYTES = 256, 1 << 20
_SURROGATE = re.compile("[\ud800-\udfff]")


class Collector:
    """Builds a batch one record at a time."""

    def __init__(self, layout: FileLayout, options: ReadOptions) -> None:
        self._layout, self._options = layout, options
        self.surveyor = Surveyor(layout, options)
        self._start()

    def _start(self) -> None:
        self._size = self._waiting_size = 0
        self._waiting: list[tuple[Any, int, Field, int | None]] = []  # to be judged together
        self._verdicts: list[tuple[bool, str | None]] = []
        self._documents: list[Any] = []
        self._lines: list[int] = []
        self._repaired: list[int] = []
        self._rejects: list[Reject] = []
        self._has_repaired = False

    @property
    def size(self) -> int:
        return self._size + self._waiting_size

    def add(self, record: Any, line: int, field: Field, sound_size: int | None = None) -> None:
        """Add a conversation, or the text in the record's `field`; or reject it.

        With `sound_size`, the record is known to be valid Unicode and at most that large.
        """
        if not self._layout.consulted:
            self._add(record, line, field, sound_size)
            return
        self._waiting.append((record, line, field, sound_size))
        self._waiting_size += (sound_size or weight(record)) + _RECORD_OVERHEAD
        if self._waiting_size > _JUDGED_BYTES:
            self._judge_waiting()

    def _judge_waiting(self) -> None:
        waiting, self._waiting, self._waiting_size = self._waiting, [], 0
        if not waiting:
            return
        verdicts = judge([item[0] for item in waiting], self._layout.field, self._options)
        self.surveyor.survey += FieldSurvey(consulted=verdicts.found)
        for at, (record, line, field, sound_size) in enumerate(waiting):
            if at in verdicts.problems:
                self.surveyor.add(record)
                self.reject(line, verdicts.problems[at])
            elif verdicts.is_filtered[at]:
                self.surveyor.add(record)
                self._keep("" if self._layout.is_chat else b"", line)
            else:
                self._add(record, line, field, sound_size)
            if len(self._verdicts) < len(self._lines):
                self._verdicts.append((verdicts.is_filtered[at], verdicts.values[at]))

    def _add(self, record: Any, line: int, field: Field, sound_size: int | None) -> None:
        self._has_repaired, before = False, self._size
        try:
            self.surveyor.add(record)
            if self._layout.mapped is not None:
                assert self._options.map is not None
                record, field, sound_size = apply_map(record, self._options.map), ("text",), None
            if self._layout.is_chat and sound_size and sound_size <= self._options.max_document_bytes:
                document, self._size = conversation(record), self._size + sound_size
            elif self._layout.is_chat:
                document = self._clean(conversation(record), 0)
            else:
                document = self._encode(text_of(record, field))
            if self._size - before > self._options.max_document_bytes:
                raise BadRecord(too_long(self._options))
            if self._layout.is_chat:
                self.surveyor.add_conversation(document)
        except BadRecord as error:
            self.reject(line, str(error))
            return
        if self._has_repaired:
            self._repaired.append(len(self._lines))
        self._keep(document, line)

    def _keep(self, document: Any, line: int) -> None:
        self._documents.append(document)
        self._lines.append(line)
        self._size += _DOCUMENT_OVERHEAD

    @property
    def has_many_rejects(self) -> bool:
        return len(self._rejects) > MANY_REJECTS

    def reject(self, line: int, reason: str) -> None:
        self._judge_waiting()
        self._rejects.append(Reject(0, line, reason, len(self._lines)))
        self._size += len(reason)

    def _encode(self, text: str) -> bytes:
        try:
            data = text.encode()
        except UnicodeEncodeError:
            self._has_repaired = True
            data = _SURROGATE.sub("\ufffd", text).encode()
        self._size += len(data)
        return data

    def _clean(self, value: Any, depth: int) -> Any:
        """Return a copy in which all text is valid Unicode."""
        if isinstance(value, bytes):
            value = decode(value)
        if isinstance(value, str):
            if not value.isascii():
                return self._encode(value).decode()
            self._size += len(value)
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
        self._judge_waiting()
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
        if self._layout.consulted:
            is_filtered = np.array([verdict[0] for verdict in self._verdicts], bool)
            batch = replace(batch, is_filtered=is_filtered, split_values=[item[1] for item in self._verdicts])
        self._start()
        return batch


def refusal(line: int, layout: FileLayout, options: ReadOptions) -> Batch:
    """Return the batch for a record that is too long to hold."""
    collector = Collector(layout, options)
    collector.reject(line, too_long(options))
    return replace(collector.take(), is_refusal=True)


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


def from_judged_column(column: pa.Array, lines: Positions, verdicts: Verdicts, options: ReadOptions) -> Batch:
    """Make a batch of the documents that their records' verdicts allow."""
    rows = np.delete(np.arange(len(column)), list(verdicts.problems))
    chosen = column.take(pa.array(rows, mask=verdicts.is_filtered[rows]))
    batch = from_column(chosen, rows, options)
    reasons = verdicts.problems | {reject.line: reject.reason for reject in batch.rejects}
    return replace(
        batch,
        line=lines[batch.line],
        rejects=tuple(
            Reject(0, int(lines[row]), reasons[row], row - earlier)
            for earlier, row in enumerate(sorted(reasons))
        ),
        survey=FieldSurvey(consulted=verdicts.found),
        is_filtered=verdicts.is_filtered[batch.line],
        split_values=[verdicts.values[row] for row in batch.line.tolist()],
    )
