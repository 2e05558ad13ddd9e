"""Decompressing blocks of bytes, in bounded memory. Whatever is not a whole archive raises."""

import bz2
import io
import itertools
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from tokenmill.sources.types import InputFile

BLOCK_BYTES = 1 << 20

_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"
    rb"|(?P<bzip2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))|(?P<xz>\xfd7zXZ\0)"
)
_DECOMPRESSORS: dict[str, Callable[[], Any]] = {
    "gzip": lambda: zlib.decompressobj(zlib.MAX_WBITS | 16),
    "bzip2": bz2.BZ2Decompressor,
    "xz": lzma.LZMADecompressor,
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
        yield from _zstd(blocks) if compression == "zstd" else _members(blocks, _DECOMPRESSORS[compression])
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
            except (OSError, zlib.error, lzma.LZMAError) as error:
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


def _zstd(blocks: Iterator[bytes]) -> Iterator[bytes]:
    import zstandard

    decompressor = zstandard.ZstdDecompressor(max_window_size=1 << zstandard.WINDOWLOG_MAX)
    file: Any = BlockFile(_whole_frames(blocks))
    reader = decompressor.stream_reader(file, read_size=1 << 18, read_across_frames=True)
    try:
        yield from iter(lambda: reader.read(BLOCK_BYTES), b"")
    except zstandard.ZstdError as error:
        raise _Damaged(error) from None


def _whole_frames(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """Pass the blocks on, and raise if they end inside a frame (RFC 8878). zstandard does not."""
    data, position, in_frame, checksum_bytes = b"", 0, False, 0
    for block in itertools.chain(blocks, [b""]):
        data, position = data[position:] + block, max(0, position - len(data))
        # No header is longer than 8 bytes, and no frame is shorter.
        while len(data) - position >= (3 if in_frame else 8):
            if in_frame:
                header = int.from_bytes(data[position : position + 3], "little")
                is_last, is_run, size = header & 1, header >> 1 & 3 == 1, header >> 3
                position += 3 + (1 if is_run else size) + is_last * checksum_bytes
                in_frame = not is_last
            elif data[position] == 0x28:
                flags = data[position + 4]
                is_single = flags >> 5 & 1
                position += 6 - is_single + (0, 1, 2, 4)[flags & 3] + (is_single, 2, 4, 8)[flags >> 6]
                in_frame, checksum_bytes = True, flags & 4
            else:  # a skippable frame, or garbage that the decompressor will refuse
                position += 8 + int.from_bytes(data[position + 4 : position + 8], "little")
        yield block
    if in_frame or position != len(data):
        raise _Damaged("it ends early")
