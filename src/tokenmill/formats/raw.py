"""`SPLIT.bin`: bare tokens, as oxidizr and nanoGPT read them."""

from collections.abc import Iterable, Mapping

from tokenmill import storage
from tokenmill.dataset.blocks import Block
from tokenmill.dataset.split import Split
from tokenmill.errors import TokenmillError
from tokenmill.formats.base import CardText, Format, OutputSplit, Shard, ShardRange, SplitFiles
from tokenmill.formats.probing import bare_dtype, bare_tokens
from tokenmill.formats.split_names import group_by_split
from tokenmill.storage.writer import Sink

# Other things that are called `.bin`, whose bytes would pass for tokens.
_OTHER_CONTENT = {
    b"\x93NUMPY": "a NumPy array with a header",
    b"PK\x03\x04": "a zip archive, such as model weights",
}


def _shard_names(target: OutputSplit, shard: Shard) -> list[str]:
    return [f"{target.name}.bin" if shard.count == 1 else f"{target.name}_{shard.number:05}.bin"]


def write_bare(name: str, part: ShardRange, blocks: Iterable[Block], sink: Sink) -> None:
    with sink.range(name, part.offset * part.target.dtype.itemsize) as file:
        for block in blocks:
            file.write(part.target.stored(block))


def _write(part: ShardRange, blocks: Iterable[Block], sink: Sink) -> None:
    write_bare(_shard_names(part.target, part.shard)[0], part, blocks, sink)


def _recognise(folder: str, sizes: Mapping[str, int]) -> dict[str, list[str]]:
    return group_by_split(sizes, ".bin", stem_names_split=True)


def _read(files: SplitFiles) -> Split:
    names = files.named(".bin")
    start = storage.read_range(files.pinned[names[0]], 0, min(files.sizes[names[0]], 8))
    for magic, content in _OTHER_CONTENT.items():
        if start.startswith(magic) and files.hints.dtype is None:
            raise TokenmillError(f"{files.shown(names[0])} is {content}, not a file of bare tokens.")
    return Split(tokens=bare_tokens(files, names, bare_dtype(files, names)))


_CARD = CardText(
    readers="oxidizr (uint32), nanoGPT (uint16) or NumPy",
    layout="A `.bin` file holds {dtype} ids end to end, with no header.",
    code="""
import numpy as np

tokens = np.memmap(f"{{path}}/{stem}.bin", "{dtype}", mode="r")
ids = tokens[:{width}]
""",
)

FORMAT = Format(
    name="raw",
    suffixes=(".bin",),
    card=_CARD,
    dtypes=("uint16", "uint32", "int32", "int64"),
    default_dtypes=("uint32",),
    rows="optional",
    extra_token=True,
    writes_ranges=True,
    shard_names=_shard_names,
    write=_write,
    recognise=_recognise,
    read=_read,
)
