"""llm.c and modded-nanogpt: shards with a 1,024-byte header, and the separator before each document."""

import struct
from collections.abc import Iterable, Mapping

import numpy as np

from tokenmill import storage
from tokenmill.dataset.blocks import Block
from tokenmill.dataset.columns import FileColumn
from tokenmill.dataset.joined import Joined
from tokenmill.dataset.split import Split
from tokenmill.errors import UsageError
from tokenmill.formats.base import CardText, Format, OutputSplit, Shard, ShardRange, SplitFiles
from tokenmill.formats.probing import damaged, expect_size, stated_dtype
from tokenmill.formats.split_names import group_by_split
from tokenmill.storage import overlap
from tokenmill.storage.writer import Sink

_HEADER = struct.Struct("<3i1012x")  # magic, version, tokens
_VARIANTS = {"uint16": (20240520, 1), "uint32": (20240801, 7)}


def _shard_names(target: OutputSplit, shard: Shard) -> list[str]:
    if shard.stop - shard.start >= 1 << 31:
        raise UsageError("An llmc shard holds fewer than 2**31 tokens. Lower --shard-tokens.")
    return [f"tokens_{target.name}_{shard.number:06}.bin"]


def _write(part: ShardRange, blocks: Iterable[Block], sink: Sink) -> None:
    target = part.target
    offset = _HEADER.size + part.offset * target.dtype.itemsize if part.offset else 0
    with sink.range(_shard_names(target, part.shard)[0], offset) as file:
        if not offset:
            file.write(_HEADER.pack(*_VARIANTS[target.dtype.name], part.shard_tokens))
        for block in blocks:
            file.write(target.stored(block))


def _header(file: storage.File, size: int) -> tuple[str, int] | None:
    """Return the dtype and the number of tokens."""
    if size < 12:
        return None
    magic, version, tokens = struct.unpack("<3i", storage.read_range(file, 0, 12))
    return next(((dtype, tokens) for dtype, words in _VARIANTS.items() if words == (magic, version)), None)


def _recognise(folder: str, sizes: Mapping[str, int]) -> dict[str, list[str]]:
    groups = group_by_split(sizes, ".bin")
    firsts = [names[0] for names in groups.values()]
    return groups if any(_header(storage.join(folder, name), sizes[name]) for name in firsts) else {}


def _read_shard(files: SplitFiles, name: str) -> FileColumn:
    header = _header(files.pinned[name], files.sizes[name])
    if header is None:
        damaged(files, name, "it has no llm.c header")
    dtype = stated_dtype(files, name, np.dtype(header[0]))
    expect_size(files, name, _HEADER.size + header[1] * dtype.itemsize, "its header")
    return FileColumn(files.pinned[name], dtype, header[1], _HEADER.size)


def _read(files: SplitFiles) -> Split:
    shards = overlap.each(lambda name: _read_shard(files, name), files.named(".bin"))
    return Split(
        tokens=Joined(shards, np.result_type(*{shard.dtype for shard in shards})), separator_first=True
    )


def _check_dtype(dtype: str, vocab_size: int) -> str | None:
    if dtype == "uint16":
        return None
    return (
        "uint32 shards get llm.c's Llama 3 header, which train_llama3.py reads and modded-nanogpt does not."
    )


_CARD = CardText(
    readers="llm.c",
    layout=(
        "A shard begins with 256 int32: a magic number, a version, the number of tokens, and zeros. The "
        "{dtype} ids follow. Documents run on from one shard into the next."
    ),
    code="""
import numpy as np

shard = f"{{path}}/{stem}.bin"
magic, version, count = np.fromfile(shard, "<i4", 3)
tokens = np.memmap(shard, "{dtype}", mode="r", offset=1024, shape=int(count))
ids = tokens[:{width}]
""",
)

FORMAT = Format(
    name="llmc",
    suffixes=(".bin",),
    card=_CARD,
    dtypes=("uint16", "uint32"),
    default_dtypes=("uint16", "uint32"),
    rows="optional",
    allows_best_fit=False,
    separator_first=True,
    shard_tokens=100_000_000,
    # The loader rejects a shard that is shorter than one global batch, the last included.
    merges_short_shard=True,
    writes_ranges=True,
    check_dtype=_check_dtype,
    shard_names=_shard_names,
    write=_write,
    recognise=_recognise,
    read=_read,
)
