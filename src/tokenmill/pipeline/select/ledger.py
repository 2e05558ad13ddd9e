"""A line of accounts for every record that a unit read, and sums of those lines."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from tokenmill.dataset.columns import Array
from tokenmill.pipeline.tokenized import Counts

DROP_REASONS = ("kept", "empty", "rejected", "nothing_to_train", "duplicate")
KEPT, EMPTY, REJECTED, NOTHING_TO_TRAIN, DUPLICATE = range(len(DROP_REASONS))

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
    "conversations": "u1",
    "repaired_surrogates": "u1",
    "checked_documents": "u1",
    "reference_documents": "u1",
}
LEDGER = np.dtype(
    [
        ("split", "<u2"),
        ("drop_reason", "u1"),
        ("source", "<u4"),
        ("tokens", "<i8"),
        ("hash", "<u8", 2),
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
            self.splits.setdefault(split, Counts()).add(_count(lines, lines["split"] == split))
        kept = lines["drop_reason"] == KEPT
        documents, tokens = (
            np.bincount(lines["source"][kept]),
            np.bincount(lines["source"][kept], lines["tokens"][kept]),
        )
        for source in np.flatnonzero(documents).tolist():
            totals = self.sources.setdefault(source, [0, 0])
            totals[0] += int(documents[source])
            totals[1] += int(tokens[source])


def _count(lines: Array, chosen: Array) -> Counts:
    counts = Counts()
    for number, reason in enumerate(DROP_REASONS):
        if (having := chosen & (lines["drop_reason"] == number)).any():
            counts.documents[reason], counts.tokens[reason] = (
                int(having.sum()),
                int(lines["tokens"][having].sum()),
            )
    kept = chosen & (lines["drop_reason"] == KEPT)
    counts.seen += Counter({name: int(lines[name][kept].sum()) for name in COUNTS})
    # A document that lost every character counts as empty.
    counts.seen += Counter(
        lost_characters=int(lines["lost_characters"][chosen & (lines["drop_reason"] == EMPTY)].sum())
    )
    return counts
