"""Decompressing blocks of bytes, in bounded memory. Whatever is not a whole archive raises."""

import bz2
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from tokenmill.sources.types import InputFile

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

BLOCK_BYTES = 1 << 20

_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
    rb"|(?P<bzip2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))|(?P<xz>\xfd7zXZ\0)"
)
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "gzip": lambda: zlib.decompressobj(zlib.MAX_WBITS | 16),
    "bzip2": bz2.BZ2Decompressor,
    "xz": lzma.LZMADecompressor,
    # Any window, such as that of `zstd --long=31`.
    "zstd": lambda: zstd.ZstdDecompressor(options={zstd.DecompressionParameter.window_log_max: 31}),
}


class BlockFile(io.RawIOBase):
    """Blocks of bytes as a file, for the libraries that want one."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._rest = filter(None, blocks), memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        rest = self._rest or memoryview(next(self._blocks, b""))
        count = min(len(buffer), len(rest))
        buffer[:count], self._rest = rest[:count], rest[count:]
        return count


def recognise(head: bytes) -> str | None:
    match = _MAGIC.match(head)
    return match.lastgroup if match else None


def decompress(blocks: Iterator[bytes], compression: str | None, source: InputFile) -> Iterator[bytes]:
    if compression is None:
        yield from blocks
        return
    try:
        yield from _members(blocks, _DECOMPRESSORS[compression])
    except _Damaged as error:
        raise source.fault(
            f"the {compression} data is cut short or corrupt ({error}). Download or compress the file again."
        ) from None


class _Damaged(Exception):
    pass


def _members(blocks: Iterator[bytes], start_member: Callable[[], Any]) -> Iterator[bytes]:
    # Not bz2.open or lzma.open: they take a damaged later member for the end of the file.
    member = None
    # The end of each member copies the rest of its input, so that is kept short.
    step = 1 << 17
    for data in (block[start : start + step] for block in blocks for start in range(0, len(block), step)):
        while True:
            if member is None:
                if not (data := data.lstrip(b"\0")):  # padding
                    break
                member = start_member()
            try:
                output = member.decompress(data, BLOCK_BYTES)
            except (OSError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
                raise _Damaged(error) from None
            if output:
                yield output
            if member.eof:
                data, member = member.unused_data, None
                continue
            data = getattr(member, "unconsumed_tail", b"")
            if not data and len(output) < BLOCK_BYTES:
                break
    if member is not None:
        raise _Damaged("it ends early")
