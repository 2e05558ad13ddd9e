"""What a unit of input leaves in the work folder: a store shard for each split, and the record of them."""

from dataclasses import dataclass

import numpy as np

from tokenmill import storage
from tokenmill.dataset.fingerprint import Digest
from tokenmill.dataset.split import MASKS, Split, open_shard
from tokenmill.errors import TokenmillError
from tokenmill.pipeline.select.ledger import UnitCounts
from tokenmill.storage.writer import Written


@dataclass(frozen=True)
class TempShard:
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
    temp_shards: list[TempShard]
    totals: UnitCounts
    rejects: int
    side_files: list[Written]  # its ledger and its rejects
    resumed: bool = False
    fault: TokenmillError | None = None  # of a file: the unit ends there, which only a budget can excuse

    @property
    def files(self) -> list[Written]:
        return [*self.side_files, *(file for temp_shard in self.temp_shards for file in temp_shard.files)]

    @property
    def tokens(self) -> int:
        return sum(temp_shard.content.length for temp_shard in self.temp_shards)
