"""Local copies of remote files, for libraries that open nothing else."""

import functools
import shutil
import tempfile
import threading
from typing import IO

from tokenmill.storage.files import info, open_read
from tokenmill.storage.paths import is_remote

_lock = threading.Lock()


def local_copy(path: str) -> str:
    """A path that stays valid until several other files have been asked for."""
    if not is_remote(path):
        return path
    with _lock:
        return _download(path, info(path)).name


@functools.lru_cache(maxsize=16)
def _download(url: str, identity: object) -> IO[bytes]:
    copy = tempfile.NamedTemporaryFile()  # noqa: SIM115 - deleted when it leaves the cache
    with open_read(url) as file:
        shutil.copyfileobj(file, copy, 32 << 20)
    copy.flush()
    return copy
