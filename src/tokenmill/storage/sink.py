"""Writing a unit's files, and noting the checksum of each."""

import contextlib
import os
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, BinaryIO

import numpy as np
import xxhash
from numpy.typing import NDArray

from tokenmill.storage import files, remote
from tokenmill.storage.paths import is_remote, join

_CHUNK_BYTES = 4 << 20
_FLUSHED_BYTES = 1 << 20


@dataclass(frozen=True)
class Written:
    """A file, or a range of one."""

    name: str
    offset: int
    size: int
    xxh3: str
    tokens: int | None = None
    is_range: bool = False


class Writer:
    def __init__(self, file: BinaryIO) -> None:
        self._file, self.hash, self.size = file, xxhash.xxh3_64(), 0

    def write(self, data: bytes | NDArray[Any]) -> None:
        view = data if isinstance(data, bytes) else np.ascontiguousarray(data).reshape(-1).view(np.uint8).data
        start = self._file.tell()
        self._file.write(view)
        self.hash.update(view)
        self.size += len(view)
        if len(view) >= _FLUSHED_BYTES:
            # Dirty pages stay, but their write-out starts, so the closing sync finds little left.
            _drop_pages(self._file.fileno(), start, len(view))


def _drop_pages(descriptor: int, start: int, size: int) -> None:
    if hasattr(os, "posix_fadvise"):
        os.posix_fadvise(descriptor, start, size, os.POSIX_FADV_DONTNEED)


class Sink:
    """Everything in `written` is on the disk. `parts` is where ranges wait when `folder` is remote.

    Unless they are to be `read_back`, files leave the page cache once they are synced. The next file then
    reuses those pages, which costs a quarter of the time that fresh ones do, and evicts nothing.
    """

    def __init__(self, folder: str, parts: str = "", *, read_back: bool = False) -> None:
        self._folder, self._parts, self._read_back = folder, parts, read_back
        self.written: list[Written] = []

    def _note(self, written: Written) -> None:
        self.written.append(written)
        if not self._read_back and not is_remote(self._folder):
            with open(join(self._folder, written.name), "rb", buffering=0) as file:
                _drop_pages(file.fileno(), written.offset, written.size)

    @contextlib.contextmanager
    def file(self, name: str) -> Iterator[Writer]:
        with files.publish(join(self._folder, name)) as scratch, open(scratch, "wb") as file:
            yield (writer := Writer(file))
        self._note(Written(name, 0, writer.size, writer.hash.hexdigest()))

    @contextlib.contextmanager
    def range(self, name: str, offset: int) -> Iterator[Writer]:
        """Part of a file that several units write. Writing it twice does no harm."""
        if is_remote(self._folder):
            with (holder := Sink(self._parts)).file(_part_name(name, offset)) as writer:
                yield writer
            self.written.append(replace(holder.written[0], name=name, offset=offset, is_range=True))
            return
        path = join(self._folder, name)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
            file.seek(offset)
            yield (writer := Writer(file))
        files.sync(path)
        files.sync(os.path.dirname(path))
        self._note(Written(name, offset, writer.size, writer.hash.hexdigest(), is_range=True))

    @contextlib.contextmanager
    def container(self, name: str, tokens: int) -> Iterator[str]:
        """A local path for a library to write."""
        with files.publish(join(self._folder, name)) as scratch:
            yield scratch
            size = os.path.getsize(scratch)
            checksum = checksum_range(scratch, 0, size)
        self._note(Written(name, 0, size, checksum, tokens))

    def adopt(self, name: str, folder: str, ready: Written) -> None:
        """Take over a file that is already written."""
        files.duplicate(join(folder, ready.name), join(self._folder, name))
        self.written.append(replace(ready, name=name))


def checksum_range(path: str, start: int, size: int) -> str:
    checksum, buffer = xxhash.xxh3_64(), memoryview(bytearray(min(size, _CHUNK_BYTES)))
    for at in range(0, size, _CHUNK_BYTES):
        chunk = buffer[: size - at]
        files.read_into(path, start + at, chunk)
        checksum.update(chunk)
    return checksum.hexdigest()


def _part_name(name: str, offset: int) -> str:
    return f"{name}.{offset}.part"


def assemble(folder: str, parts: str, name: str, offsets: Sequence[int]) -> None:
    """Join the ranges of a remote file. On S3 the server does it, as one multipart upload."""
    url, sources = join(folder, name), [join(parts, _part_name(name, offset)) for offset in offsets]
    if len(sources) == 1:
        files.duplicate(sources[0], url)
    elif url.startswith("s3") and parts.startswith("s3"):
        remote.call(url, lambda fs, path: fs.merge(path, [remote.filesystem(part)[1] for part in sources]))
    else:
        with files.publish(url) as scratch, open(scratch, "wb") as whole:
            for source in sources:
                with files.open_read(source) as part:
                    shutil.copyfileobj(part, whole, _CHUNK_BYTES)
