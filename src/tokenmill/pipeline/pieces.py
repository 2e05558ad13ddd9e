"""What a unit of input leaves in the work folder: a store shard for each split, and the record of them."""

import contextlib
from dataclasses import dataclass

import numpy as np

from tokenmill import storage
from tokenmill.errors import TokenmillError
from tokenmill.pipeline.encoding import Documents
from tokenmill.pipeline.ledger import Totals
from tokenmill.pipeline.work import scratch_folder
from tokenmill.storage.sink import Sink, Writer, Written
from tokenmill.store.blocks import Block
from tokenmill.store.columns import Constant
from tokenmill.store.fingerprint import Digest, digest
from tokenmill.store.shard import DOCS, MASKS, TOKENS, open_shard
from tokenmill.store.split import END, MASK, ORIGIN, Split
from tokenmill.store.spool import Spool


@dataclass(frozen=True)
class Piece:
    """Its origins count sources, and in a byte range also lines, from the start of its unit."""

    stem: str
    split: int
    documents: int
    content: Digest
    files: list[Written]

    @property
    def has_mask(self) -> bool:
        return any(file.name.endswith(MASKS) for file in self.files)

    def open(self, folder: str, dtype: str) -> Split:
        path = storage.join(folder, self.stem)
        return open_shard(
            lambda suffix: path + suffix, np.dtype(dtype), self.content.length, self.documents, self.has_mask
        )


@dataclass(frozen=True)
class UnitRecord:
    key: str
    size: int  # of its input
    line_count: int
    pieces: list[Piece]
    totals: Totals
    rejects: int
    side_files: list[Written]  # its ledger and its rejects
    resumed: bool = False
    fault: TokenmillError | None = None  # of a file: the unit ends there, which only a budget can excuse

    @property
    def files(self) -> list[Written]:
        return [*self.side_files, *(file for piece in self.pieces for file in piece.files)]

    @property
    def tokens(self) -> int:
        return sum(piece.content.length for piece in self.pieces)


class PieceWriter:
    """Its files are published when `stack` closes, and dropped if that is by an error."""

    def __init__(
        self, folder: str, stem: str, split: int, stack: contextlib.ExitStack, read_back: bool
    ) -> None:
        self._stem, self._split, self._stack = stem, split, stack
        self._sink = Sink(folder, read_back=read_back)
        self._tokens, self._docs = self._open(TOKENS), self._open(DOCS)
        self._mask: Writer | None = None
        self._origins = Spool(ORIGIN, scratch=scratch_folder(folder))
        self._content, self._documents = Digest(), 0

    def _open(self, suffix: str) -> Writer:
        return self._stack.enter_context(self._sink.file(self._stem + suffix))

    def write(self, documents: Documents) -> None:
        ends, mask = np.cumsum(documents.lengths), documents.mask
        if self._mask is None and mask is not None and not mask.all():
            self._mask = self._open(MASKS)
            for ones in Constant(1, self._content.length, MASK).chunks():
                self._mask.write(ones)
        if self._mask is not None:
            self._mask.write(np.ones(len(documents.tokens), MASK) if mask is None else mask)
        self._tokens.write(documents.tokens)
        self._docs.write((self._content.length + ends).astype(END))
        self._origins.append(documents.origins)
        self._content += digest(Block(documents.tokens, mask, ends))
        self._documents += len(ends)

    def end(self) -> None:
        for origins in self._origins.finish().chunks():
            self._docs.write(origins)

    def piece(self) -> Piece:
        """Once the files are published."""
        return Piece(self._stem, self._split, self._documents, self._content, self._sink.written)
