"""Small ranges of remote files, a thousand a second.

The SDKs take milliseconds of CPU for a request. So each file is given a plain address once, signed where that
is needed, and is then read over bare connections.
"""

import functools
import logging
import os
import time
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from tokenmill.errors import TokenmillError
from tokenmill.storage import hub, remote, s3, web
from tokenmill.storage.connections import Connections, connections_to
from tokenmill.storage.paths import is_s3, is_web, redact
from tokenmill.storage.versions import FileInfo, NotStreamable, PinnedFile, changed

TIMEOUT_SECONDS = 10.0  # to connect, and between bytes
_ADDRESS_SECONDS = 15 * 60  # a signature lasts longer, and one that does not is renewed when it is refused
_REFUSALS = (301, 307, 400, 401, 403)

_not_before: dict[str, float] = {}  # by host: when its Retry-After ends, which holds for all threads
_unsigned_buckets: set[str] = set()  # that take no signed address, so that the SDK reads them


@dataclass(frozen=True)
class _Address:
    url: str
    headers: dict[str, str]
    connections: Connections
    host: str
    made: float = field(default_factory=time.monotonic)


class _Refused(OSError):
    def __init__(self, reply: Any) -> None:
        super().__init__(f"{reply.status} {reply.reason}")
        self.status, self.response = reply.status, reply


def _find_address(url: str) -> _Address:
    headers: dict[str, str]
    if is_s3(url):
        address, headers = s3.signed_address(url), {}
    elif is_web(url):
        address, headers = web.address(url)
    else:
        address, headers = hub.address(url)
    parts = urlsplit(address)
    connections = connections_to(f"{parts.scheme}://{parts.netloc}", TIMEOUT_SECONDS, os.getpid())
    return _Address(address, headers | {"Accept-Encoding": "identity"}, connections, parts.netloc)


_addresses: dict[str, _Address] = {}
os.register_at_fork(after_in_child=_addresses.clear)


def _address(url: str) -> _Address:
    known = _addresses.get(url)
    if known is None or time.monotonic() - known.made > _ADDRESS_SECONDS:
        known = _addresses[url] = _find_address(url)
    return known


def _get(url: str, start: int, size: int) -> tuple[Any, bytes]:
    """Return the reply, and its body if that is the range."""
    address = _address(url)
    if (pause := _not_before.get(address.host, 0) - time.monotonic()) > 0:
        time.sleep(pause)
    headers = address.headers | {"Range": f"bytes={start}-{start + size - 1}"}
    with address.connections.get(address.url, headers, follow_redirects=not is_s3(url)) as reply:
        if reply.status not in (200, 206, 416):
            if asked := remote.asked_pause(error := _Refused(reply)):
                _not_before[address.host] = time.monotonic() + min(asked, remote.RATE_LIMIT_SECONDS)
            raise error
        is_range = reply.headers.get("Content-Range", "").startswith(f"bytes {start}-")
        # A server may answer a range that is the whole file with the whole file.
        is_all = reply.status == 200 and not start and reply.headers.get("Content-Length") == str(size)
        return reply, reply.read() if is_range or is_all else b""


def _get_renewing(url: str, start: int, size: int) -> tuple[Any, bytes]:
    try:
        return _get(url, start, size)
    except _Refused as error:
        if error.status not in _REFUSALS or is_web(url):
            raise
    _addresses.pop(url, None)
    return _get(url, start, size)


def _version(reply: Any) -> FileInfo:
    headers = reply.headers
    size = (
        headers.get("Content-Length", "")
        if reply.status == 200
        else headers.get("Content-Range", "").rpartition("/")[2]
    )
    stamp = headers.get("ETag") or headers.get("Last-Modified") or ""
    return FileInfo(int(size) if size.isdecimal() else -1, stamp.strip('"'))


def _ignores_ranges(url: str) -> NotStreamable:
    return NotStreamable(
        f"{redact(url)} cannot be streamed, since its server does not send ranges of a file. Leave out "
        f"stream=True to download it, or copy it to a bucket with `tokenmill convert URL -o s3://...`."
    )


def web_info(url: str) -> FileInfo | None:
    """Look up a file on a web server, which must send ranges."""

    def probe() -> tuple[Any, bytes]:
        reply, data = _get(url, 0, 1)
        is_promised = reply.status == 206 and _version(reply).size > 0
        return reply, remote.exactly(data, 0, 1) if is_promised else data

    try:
        reply, data = remote.request(url, probe)
    except FileNotFoundError:
        return None
    found = _version(reply)
    if found.size < 0 or (found.size and not data):
        raise _ignores_ranges(url)
    if not found.stamp:
        _warn_of_no_versions(urlsplit(redact(url)).netloc)
    elif found.stamp == reply.headers.get("Date"):
        time.sleep(1)  # another change within this second would leave Last-Modified as it is
    return found


@functools.cache
def _warn_of_no_versions(host: str) -> None:
    logging.getLogger("tokenmill").warning(
        "%s sends neither ETag nor Last-Modified. A file that is replaced there by one of the same size "
        "will go unnoticed.",
        host,
    )


def read_range(file: PinnedFile, start: int, size: int) -> bytes | None:
    """Return a range of that version of the file. None: it has no plain address, and its SDK must read it."""
    url, bucket = file.path, file.path.split("/")[2] if is_s3(file.path) else None
    if bucket in _unsigned_buckets or not (bucket or is_web(url) or hub.is_pinned(url)):
        return None

    def fetch() -> bytes | None:
        try:
            reply, data = _get_renewing(url, start, size)
        except _Refused as error:
            if bucket is None or error.status not in _REFUSALS:
                raise
            _unsigned_buckets.add(bucket)  # it lies in another region, say, or the requester pays
            return None
        found = _version(reply)
        # A commit on the Hub cannot change, and its servers have other stamps than its listing.
        if found.size != file.info.size or (found.stamp != file.info.stamp and not url.startswith("hf://")):
            raise changed(url)
        if reply.status == 200 and not data:
            raise _ignores_ranges(url)
        return remote.exactly(data, start, size)

    try:
        return remote.request(url, fetch)
    except FileNotFoundError:
        raise TokenmillError(f"{redact(url)} was removed while in use. Put it back.") from None
