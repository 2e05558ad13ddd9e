"""What a unit reports to the driver: a line of accounts for each record, their sums, and its files."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from tokenmill.dataset.columns import Array
from tokenmill.decontamination import MATCH
from tokenmill.errors import TokenmillError
from tokenmill.pipeline.select.filters import EMPTY, KEPT, OUTCOMES
from tokenmill.pipeline.tokenized import Counts, TempShard
from tokenmill.sources import FieldSurvey
from tokenmill.storage.writer import Written

# Summed over the kept documents into the manifest's `counts`.
COUNTS = {
    "text_bytes": "<u8",
    "control_tokens": "<u4",
    "separators_inside": "<u4",
    "unknown_tokens": "<u4",
    "lost_characters": "<u4",
    "untrained_tokens": "<u4",
    "reasoning_dropped": "<u2",
    "messages_dropped": "<u2",
    "tools_dropped": "<u2",
    "documents_dropped": "<u2",
    "control_tokens_as_text": "<u2",
    "already_formatted": "u1",
    "blank_documents": "u1",
    "repeated_bos": "u1",
    "conversations": "u1",
    "further_pieces": "u1",  # documents that --train-on each made, beyond a conversation's first
    "repaired_surrogates": "u1",
    "checked_documents": "u1",
    "reference_documents": "u1",
}
LEDGER = np.dtype(
    [
        ("split", "<u2"),
        ("outcome", "u1"),
        ("source", "<u4"),
        ("tokens", "<i8"),
        ("line", "<u8"),
        ("hash", "<u8", 2),  # of the text
        ("token_hash", "<u8", 2),
        ("value", "<u2"),  # for --split-by: its number among the unit's values, from 1 on
        ("match", MATCH),
        *COUNTS.items(),
    ]
)


@dataclass
class UnitCounts:
    """Of some ledger lines: a tally for each split, and the documents and tokens kept of each source."""

    splits: dict[int, Counts] = field(default_factory=dict)
    sources: dict[int, list[int]] = field(default_factory=dict)

    def add_lines(self, lines: Array) -> None:
        for split in np.flatnonzero(np.bincount(lines["split"])).tolist():
            is_own = lines["split"] == split
            self.splits.setdefault(split, Counts()).add(_count(lines if is_own.all() else lines[is_own]))
        kept = lines["outcome"] == KEPT
        documents, tokens = (
            np.bincount(lines["source"][kept]),
            np.bincount(lines["source"][kept], lines["tokens"][kept]),
        )
        for source in np.flatnonzero(documents).tolist():
            totals = self.sources.setdefault(source, [0, 0])
            totals[0] += int(documents[source])
            totals[1] += int(tokens[source])


def _count(lines: Array) -> Counts:
    counts = Counts()
    for number, reason in enumerate(OUTCOMES):
        if (having := lines["outcome"] == number).any():
            counts.documents[reason], counts.tokens[reason] = (
                int(having.sum()),
                int(lines["tokens"][having].sum()),
            )
    kept = lines["outcome"] == KEPT
    counts.seen += Counter({name: int(lines[name][kept].sum()) for name in COUNTS})
    # A document that lost every character counts as empty.
    counts.seen += Counter(lost_characters=int(lines["lost_characters"][lines["outcome"] == EMPTY].sum()))
    return counts


LEDGER_SUFFIX, REJECTS_SUFFIX = ".ledger", ".rejects"


@dataclass(frozen=True)
class UnitRecord:
    key: str
    size: int  # of its input
    line_count: int
    temp_shards: list[TempShard]
    totals: UnitCounts
    rejects: int
    side_files: list[Written]  # its ledger and its rejects
    survey: FieldSurvey = FieldSurvey()
    values: list[str] = field(default_factory=list)  # for --split-by
    resumed: bool = False
    fault: TokenmillError | None = None  # of a file: the unit ends there, which only a budget can excuse

    @property
    def files(self) -> list[Written]:
        return [*self.side_files, *(file for temp_shard in self.temp_shards for file in temp_shard.files)]

    @property
    def tokens(self) -> int:
        return sum(temp_shard.content.length for temp_shard in self.temp_shards)
