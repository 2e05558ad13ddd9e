"""Listing, reading and atomically writing files."""

import contextlib
import glob as local_glob
import io
import os
import shutil
import stat
import tempfile
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO, cast

from tokenmill.errors import TokenmillError
from tokenmill.storage import remote
from tokenmill.storage.paths import is_remote, redact

TEMPORARY_SUFFIX = ".tokenmill-tmp"


@dataclass(frozen=True, slots=True)
class FileInfo:
    size: int
    stamp: str  # changes when the content does: a modification time, an ETag or a blob id
    is_folder: bool = False


def _local_info(status: os.stat_result) -> FileInfo:
    return FileInfo(status.st_size, str(status.st_mtime_ns), stat.S_ISDIR(status.st_mode))


def _remote_info(details: dict[str, Any]) -> FileInfo:
    keys = ("ETag", "etag", "blob_id", "md5Hash", "mtime", "LastModified", "created")
    stamp = next((str(details[key]).strip('"') for key in keys if details.get(key)), "")
    return FileInfo(int(details.get("size") or 0), stamp, details.get("type") == "directory")


def info(path: str) -> FileInfo | None:
    """None where nothing is at `path`."""
    try:
        if is_remote(path):
            return _remote_info(remote.call(path, lambda fs, inner: fs.info(inner)))
        return _local_info(os.stat(path))
    except (FileNotFoundError, NotADirectoryError):
        return None


def exists(path: str) -> bool:
    return info(path) is not None


def list_files(folder: str) -> dict[str, FileInfo]:
    """Every file below `folder` by relative name, sorted. Follows links; a missing folder is empty."""
    if not is_remote(folder):
        return dict(sorted(_walk(folder, "", frozenset())))

    def find(fs: Any, inner: str) -> dict[str, FileInfo]:
        prefix = inner.rstrip("/") + "/"
        found = fs.find(inner, detail=True)
        names = sorted(name for name in found if name.startswith(prefix) and not name.endswith("/"))
        return {name.removeprefix(prefix): _remote_info(found[name]) for name in names}

    try:
        return remote.call(folder, find)
    except FileNotFoundError:
        return {}


def _walk(folder: str, prefix: str, above: frozenset[str]) -> Iterator[tuple[str, FileInfo]]:
    real = os.path.realpath(folder)
    if real in above or not os.path.isdir(real):
        return
    for entry in list(os.scandir(folder)):
        if entry.is_dir():
            yield from _walk(entry.path, f"{prefix}{entry.name}/", above | {real})
            continue
        try:
            yield prefix + entry.name, _local_info(entry.stat())
        except FileNotFoundError:
            if entry.is_symlink():  # listed, so that reading it fails by name
                yield prefix + entry.name, FileInfo(0, "broken link")


def glob(pattern: str) -> dict[str, FileInfo]:
    """The files and folders that match, by full path, sorted."""
    if not is_remote(pattern):
        paths = sorted(local_glob.glob(pattern, recursive=True))
        return {path: info(path) or FileInfo(0, "broken link") for path in paths}

    def match(fs: Any, inner: str) -> dict[str, FileInfo]:
        found = fs.glob(inner, detail=True)
        return {fs.unstrip_protocol(name): _remote_info(found[name]) for name in sorted(found)}

    return remote.call(pattern, match)


def open_read(path: str, size: int | None = None, buffer_bytes: int = 1 << 16) -> BinaryIO:
    """A seekable file. Give the `size` of a remote one to save a request."""
    if not is_remote(path):
        return open(path, "rb", buffering=buffer_bytes)
    if size is None:
        size = _remote_info(remote.call(path, lambda fs, inner: fs.info(inner))).size
    return cast(BinaryIO, io.BufferedReader(remote.RangeReader(path, size), buffer_bytes))


def read_bytes(path: str) -> bytes:
    if is_remote(path):
        return remote.call(path, lambda fs, inner: bytes(fs.cat_file(inner)))
    with open(path, "rb") as file:
        return file.read()


def read_range(path: str, start: int, size: int) -> bytes:
    """Exactly `size` bytes."""
    if is_remote(path):
        return remote.read_range(path, start, size)
    with open(path, "rb") as file:
        file.seek(start)
        data = file.read(size)
    if len(data) != size:
        raise _cut_short(path, start + size)
    return data


def read_into(path: str, start: int, buffer: memoryview) -> None:
    """Fill `buffer` with the bytes from `start` on."""
    if is_remote(path):
        buffer[:] = remote.read_range(path, start, len(buffer))
        return
    with open(path, "rb") as file:
        file.seek(start)
        if file.readinto(buffer) != len(buffer):
            raise _cut_short(path, start + len(buffer))


def _cut_short(path: str, needed: int) -> TokenmillError:
    return TokenmillError(
        f"{redact(path)} is shorter than {needed:,} bytes: it was cut or changed while in use."
    )


def sync(path: str) -> None:
    """Flush a local file, or the names in a local folder, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def publish(path: str, *, durable: bool = True) -> Iterator[str]:
    """Yield a local path to write. When the block ends, that file appears at `path`, whole or not at all.

    With `durable` it is on the disk by then, so that a record written afterwards can vouch for it.
    """
    folder = tempfile.gettempdir() if is_remote(path) else os.path.dirname(path)
    os.makedirs(folder, exist_ok=True)
    scratch = os.path.join(folder, f".{uuid.uuid4().hex}{TEMPORARY_SUFFIX}")
    try:
        yield scratch
        if is_remote(path):
            remote.upload(scratch, path)
            return
        if durable:
            sync(scratch)
        os.replace(scratch, path)
        if durable:
            sync(folder)
    except OSError as error:
        error.filename = redact(path) if error.filename in (None, scratch) else error.filename
        raise
    finally:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(scratch)


def write_bytes(path: str, data: bytes, *, durable: bool = True) -> None:
    with publish(path, durable=durable) as scratch, open(scratch, "wb") as file:
        file.write(data)


def duplicate(source: str, path: str) -> None:
    """Make `path` hold the bytes of `source`: a hard link or a server-side copy where that is possible."""
    if is_remote(source) and source.partition("://")[0] == path.partition("://")[0]:
        remote.call(path, lambda fs, inner: fs.cp_file(remote.filesystem(source)[1], inner))
        return
    with publish(path) as scratch:
        try:
            os.link(source, scratch)
        except OSError:
            with open_read(source) as reader, open(scratch, "wb") as writer:
                shutil.copyfileobj(reader, writer, 16 << 20)


def remove(path: str) -> None:
    """Remove a file if it is there."""
    with contextlib.suppress(FileNotFoundError):
        if is_remote(path):
            remote.call(path, lambda fs, inner: fs.rm_file(inner))
        else:
            os.unlink(path)


def remove_tree(folder: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        if is_remote(folder):
            remote.call(folder, lambda fs, inner: fs.rm(inner, recursive=True))
        else:
            shutil.rmtree(folder)
