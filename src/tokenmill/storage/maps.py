"""Memory maps of local files, no more at a time than the process may hold open."""

import functools
import mmap
import os
import resource
import tempfile
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tokenmill.errors import TokenmillError


def open_file_budget() -> int:
    """How many files one cache may keep open. Each map holds a descriptor."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 8192 if limit == resource.RLIM_INFINITY else max(8, min(limit // 4, 8192))


def mapped(path: str, size: int) -> mmap.mmap:
    """A read-only map of a file that must hold at least `size` bytes."""
    status = os.stat(path)
    if status.st_size < size:
        raise TokenmillError(
            f"{path} holds {status.st_size:,} bytes, not {size:,}: it was cut. Copy it again."
        )
    # Keyed by identity, so that a dataset rebuilt at the same path is never read through an old map.
    return _map(path, status.st_ino, status.st_size, status.st_mtime_ns)


@functools.lru_cache(maxsize=open_file_budget())
def _map(path: str, *identity: int) -> mmap.mmap:
    with open(path, "rb", buffering=0) as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def release_maps() -> None:
    """Drop the cached maps, whose pages count as this process's memory and pin deleted files."""
    _map.cache_clear()


def scratch_array(count: int, dtype: DTypeLike, folder: str | None = None) -> NDArray[Any]:
    """Zeros in a nameless mapped file, for what is kept per document."""
    size = count * np.dtype(dtype).itemsize
    if size < 1 << 20:
        return np.zeros(count, dtype)
    with tempfile.TemporaryFile(dir=folder) as file:
        if hasattr(os, "posix_fallocate"):  # a full disk is then an error here, not SIGBUS later
            os.posix_fallocate(file.fileno(), 0, size)
        file.truncate(size)
        return np.frombuffer(mmap.mmap(file.fileno(), size), dtype)
