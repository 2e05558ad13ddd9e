"""What the parts of this package tell each other."""

import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tokenmill import storage
from tokenmill.errors import TokenmillError, UsageError

FORMATS = ("jsonl", "json", "csv", "tsv", "parquet", "arrow", "text")
BATCH_BYTES = 8 << 20

_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "f": "\f", "0": "\0", "\\": "\\"}


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    text_field: str | None = None
    input_format: str | None = None
    encoding: str | None = None
    text_delimiter: str | None = None
    max_document_bytes: int = 256_000_000
    prefer_chat: bool = False

    def __post_init__(self) -> None:
        if self.input_format not in (None, *FORMATS):
            raise UsageError(f"--input-format is one of {', '.join(FORMATS)}, not {self.input_format!r}.")
        for flag, value in (("--text-field", self.text_field), ("--text-delimiter", self.text_delimiter)):
            if value is not None and not (isinstance(value, str) and value):
                raise UsageError(f"{flag} needs some text, not {value!r}.")
        if not isinstance(self.max_document_bytes, int) or self.max_document_bytes < 1:
            raise UsageError(f"--max-document-bytes must be at least 1, not {self.max_document_bytes!r}.")
        try:
            "".encode("utf-8" if self.encoding is None else self.encoding)
        except (LookupError, TypeError, ValueError):
            raise UsageError(
                f"--encoding {self.encoding!r} is unknown. Examples: utf-8, utf-16-le, cp1252, shift_jis."
            ) from None

    @property
    def delimiter(self) -> bytes | None:
        r"""The text delimiter. A shell passes '\n' as two characters, so the usual escapes are read."""
        if self.text_delimiter is None:
            return None
        text = re.sub(r"\\([nrtf0\\])", lambda match: _ESCAPES[match[1]], self.text_delimiter)
        return text.replace("\r\n", "\n").encode(errors="surrogateescape")

    @property
    def max_record_bytes(self) -> int:
        """The most that is held of one record: a document, with room for its other fields."""
        return self.max_document_bytes + (1 << 20)


@dataclass(frozen=True, slots=True)
class InputFile:
    """`path`, `size` and `stamp` are None for what can be read only once: a pipe or an iterable."""

    name: str  # publishable: relative to the deepest folder that holds all the inputs
    split: str
    path: str | None = None
    size: int | None = None
    stamp: str | None = None

    def fault(self, problem: str) -> TokenmillError:
        return TokenmillError(f"{storage.redact(self.path or self.name)}: {problem}")


class Feed:
    """An iterator whose start can be looked at any number of times before it is taken, once."""

    def __init__(self, items: Iterable[Any], *, holds_bytes: bool) -> None:
        self.holds_bytes = holds_bytes  # blocks of a file, rather than documents or records
        self._items = iter(items)
        self._seen: deque[Any] = deque()
        self._is_taken = False

    def peek(self) -> Iterator[Any]:
        yield from list(self._seen)
        for item in self._items:
            self._seen.append(item)
            yield item

    def take(self) -> Iterator[Any]:
        if self._is_taken:
            raise TokenmillError("A pipe or an iterable can be read only once.")
        self._is_taken = True
        while self._seen:
            yield self._seen.popleft()
        yield from self._items


@dataclass(frozen=True)
class Inputs:
    sources: tuple[InputFile, ...]
    splits: tuple[str, ...]
    notices: tuple[str, ...]
    feeds: Mapping[int, Feed] = field(default_factory=dict)  # by index into `sources`


@dataclass(frozen=True, slots=True)
class Dialect:
    """How a CSV file is written."""

    delimiter: str
    is_quoted: bool
    is_spaced: bool = False  # a space follows each delimiter
    columns: tuple[str, ...] = ()
    header_line: int = 0


@dataclass(frozen=True, slots=True)
class FileLayout:
    """What the start of a source says about all of it."""

    format: str
    compression: str | None = None
    encoding: str = "utf-8"
    bom_bytes: int = 0
    ends_lines_with_cr: bool = False
    field: tuple[str, ...] = ()  # the keys that lead to the text; none where a record is itself the text
    is_chat: bool = False
    dialect: Dialect | None = None
