"""Files on a plain web server.

A server need not serve ranges, or say how long a file is or which version. Where it does not, the file is
downloaded whole to a temporary one, and read from there.
"""

import contextlib
import functools
import os
import re
import tempfile
import threading
import time
from collections import OrderedDict
from typing import IO

import requests
import xxhash

from tokenmill.storage import remote
from tokenmill.storage.versions import FileInfo, changed

_TIMEOUT_SECONDS = 30, 300  # to connect, and between bytes
_CONTENT_STAMP = "xxh3-"
# More than are read at once, or a file would be downloaded again for each of its ranges.
_COPIES_KEPT = 2 * (os.cpu_count() or 1) + 12

_copies: OrderedDict[tuple[str, FileInfo], IO[bytes]] = OrderedDict()


@functools.lru_cache(maxsize=1024)
def _session(pid: int, thread: int) -> requests.Session:
    return requests.Session()


@functools.lru_cache(maxsize=1024)
def _download_lock(pid: int, url: str) -> threading.Lock:
    return threading.Lock()


def _get(url: str, start: int = 0, size: int | None = None) -> requests.Response:
    """Start a GET request.

    The body is not read yet. A reply of 416 is returned, since it tells the file's size.
    """
    headers = {"Accept-Encoding": "identity"}
    if size is not None:
        headers["Range"] = f"bytes={start}-{start + size - 1}"
    session = _session(os.getpid(), threading.get_ident())
    reply = session.get(url, headers=headers, stream=True, timeout=_TIMEOUT_SECONDS)
    if not reply.ok and reply.status_code != 416:
        reply.close()
        reply.raise_for_status()
    return reply


def _stated_info(reply: requests.Response) -> FileInfo | None:
    """Return the size and version in a reply's headers, if they give both."""
    headers = reply.headers
    stamp = headers.get("ETag") or headers.get("Last-Modified")
    if reply.status_code == 200:
        size = headers.get("Content-Length", "")
    else:
        size = headers.get("Content-Range", "").rpartition("/")[2]
    if not stamp or not size.isdecimal() or headers.get("Content-Encoding", "") not in ("", "identity"):
        return None
    return FileInfo(int(size), stamp.strip('"'))


def _keep_copy(url: str, reply: requests.Response, stated: FileInfo | None) -> tuple[FileInfo, IO[bytes]]:
    copy, checksum = tempfile.TemporaryFile(), xxhash.xxh3_128()  # noqa: SIM115 - closed when it is dropped
    for block in reply.iter_content(1 << 20):
        copy.write(block)
        checksum.update(block)
    copy.flush()
    found = stated or FileInfo(copy.tell(), _CONTENT_STAMP + checksum.hexdigest())
    _copies[url, found] = copy
    while len(_copies) > _COPIES_KEPT:
        _copies.popitem(last=False)
    return found, copy


def _info(url: str) -> FileInfo:
    # Not HEAD, which a signed URL does not allow.
    with _get(url, 0, 1) as reply:
        stated = _stated_info(reply)
        if stated and stated.stamp == reply.headers.get("Date"):
            time.sleep(1)  # another change within this second would leave Last-Modified as it is
        if stated or reply.status_code == 200:
            return stated or _keep_copy(url, reply, None)[0]
    with _get(url) as reply:
        return _keep_copy(url, reply, None)[0]


def info(url: str) -> FileInfo:
    return remote.request(url, lambda: _info(url))


def address(url: str) -> tuple[str, dict[str, str]]:
    """Return a URL as it is sent, and the header for a password in it or in .netrc."""
    request = _session(os.getpid(), 0).prepare_request(requests.Request("GET", url))
    password = request.headers.get("Authorization")
    headers = {"Authorization": str(password)} if password else {}
    return requests.utils.urldefragauth(str(request.url)), headers


def read_bytes(url: str) -> bytes:
    return remote.request(url, lambda: _get(url).content)


def _read_range(url: str, start: int, size: int, pinned: FileInfo) -> bytes:
    is_stated = not pinned.stamp.startswith(_CONTENT_STAMP)
    if (copy := _copies.get((url, pinned))) is None:
        with _get(url, start, size if is_stated else None) as reply:
            if is_stated and _stated_info(reply) != pinned:
                raise changed(url)
            if re.match(f"bytes {start}-", reply.headers.get("Content-Range", "")):
                return reply.content
            if reply.status_code != 200:
                raise OSError(f"the reply is not the range at offset {start:,}")
            with _download_lock(os.getpid(), url):
                if (copy := _copies.get((url, pinned))) is None:
                    found, copy = _keep_copy(url, reply, pinned if is_stated else None)
                    if found != pinned:
                        raise changed(url)
    with contextlib.suppress(KeyError):  # another thread has dropped it
        _copies.move_to_end((url, pinned))
    return os.pread(copy.fileno(), size, start)


def read_range(url: str, start: int, size: int, pinned: FileInfo | None) -> bytes:
    version = pinned or info(url)
    return remote.request(url, lambda: remote.exactly(_read_range(url, start, size, version), start, size))
