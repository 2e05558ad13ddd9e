"""Deciding, in input order, which tokenized documents are kept: duplicates first, then the budget."""

import itertools
from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np
import xxhash

from tokenmill import storage
from tokenmill.dataset.columns import Array, FileColumn
from tokenmill.dataset.joining import head, join_splits, relocated
from tokenmill.dataset.split import END, Split
from tokenmill.dataset.spool import Spool
from tokenmill.options import BuildOptions
from tokenmill.packing.select import CHUNK_DOCUMENTS, select
from tokenmill.pipeline.checkpoint import scratch_folder, spools_in
from tokenmill.pipeline.select.dedup import SeenHashes
from tokenmill.pipeline.select.filters import DUPLICATE, EMPTY, KEPT, REJECTED
from tokenmill.pipeline.select.ledger import LEDGER, LEDGER_SUFFIX, REJECTS_SUFFIX, UnitCounts, UnitRecord
from tokenmill.pipeline.select.rejects import RejectList, read_rejects
from tokenmill.pipeline.tokenized import Counts, TempShard, TokenizedSplit
from tokenmill.sources import FieldSurvey, Inputs, Task


@dataclass
class _GrowingSplit:
    """A split while its units come in."""

    remaining_tokens: int | None  # tokens that still fit
    kept: Spool  # under --dedup: indices into all the documents of `parts`
    is_open: bool = True
    seen: int = 0  # documents of `parts`
    temp_shards: list[TempShard] = field(default_factory=list)
    parts: list[Split] = field(default_factory=list)
    counts: Counts = field(default_factory=Counts)


class Selection:
    """Takes the units in input order, and knows when each split has enough."""

    def __init__(
        self, folder: str, dtype: str, inputs: Inputs, splits: tuple[str, ...], options: BuildOptions
    ) -> None:
        self._folder, self._dtype = folder, dtype  # of the temporary shards
        self._inputs, self._names = inputs, splits
        self.rejects = RejectList(options.on_error, options.max_rejects)
        self._splits_by_ratio = options.split_ratios is not None
        budget = options.max_tokens
        self._first_ends_all = isinstance(budget, int) and self._splits_by_ratio
        budgets = {splits[0]: budget} if isinstance(budget, int) else budget or {}
        scratch = scratch_folder(folder)
        self._splits = [_GrowingSplit(budgets.get(name), Spool(END, scratch=scratch)) for name in splits]
        self._seen = SeenHashes(scratch) if options.dedup else None
        self._lines_before: Counter[int] = Counter()
        self._keys = xxhash.xxh3_128()
        self.survey = FieldSurvey()
        self.by_source = np.zeros((len(inputs.sources), 2), np.int64)  # documents, tokens

    def _fed_by(self, input_split: str) -> list[_GrowingSplit]:
        if self._splits_by_ratio:
            return self._splits[:1] if self._first_ends_all else self._splits
        return [self._splits[self._names.index(input_split)]]

    def wants(self, input_split: str) -> bool:
        return any(split.is_open for split in self._fed_by(input_split))

    def remaining_tokens(self, input_split: str) -> int | None:
        """Return the fewest further tokens of that input that are wanted. None means all of it."""
        remaining = [split.remaining_tokens for split in self._fed_by(input_split) if split.is_open]
        return None if None in remaining else sum(filter(None, remaining))

    @property
    def identity(self) -> str:
        """Of the units taken, whose keys stand for their content."""
        return self._keys.hexdigest()

    def take(self, task: Task, record: UnitRecord) -> None:
        self._keys.update(record.key.encode())
        self.survey += record.survey
        first_line = self._lines_before[task.sources[0]]
        self._lines_before[task.sources[0]] += record.line_count
        totals = record.totals if self._takes_whole(record) else self._sift(record)
        rejected = sum(counts.documents.get("rejected", 0) for counts in totals.splits.values())
        if rejected:
            listed = read_rejects(storage.join(self._folder, record.key + REJECTS_SUFFIX))
            for source, line, reason in itertools.islice(listed, rejected):
                self.rejects.add(self._inputs.sources[task.sources[source]], first_line + line, reason)
        for number, counts in totals.splits.items():
            split = self._splits[number]
            split.counts.add(counts)
            if totals is record.totals and split.remaining_tokens is not None:
                split.remaining_tokens -= counts.tokens.get("kept", 0)
        for source, kept in totals.sources.items():
            self.by_source[task.sources[source]] += kept
        for temp_shard in record.temp_shards:
            if temp_shard.split in totals.splits and totals.splits[temp_shard.split].documents.get("kept"):
                split, part = (
                    self._splits[temp_shard.split],
                    temp_shard.open(self._folder, self._dtype),
                )
                split.temp_shards.append(temp_shard)
                split.parts.append(relocated(part, task.sources[0], first_line))
                split.seen += temp_shard.documents

    def _takes_whole(self, record: UnitRecord) -> bool:
        def fits(split: _GrowingSplit, counts: Counts) -> bool:
            return split.is_open and (
                split.remaining_tokens is None or counts.tokens.get("kept", 0) < split.remaining_tokens
            )

        return self._seen is None and all(
            fits(self._splits[n], counts) for n, counts in record.totals.splits.items()
        )

    def _sift(self, record: UnitRecord) -> UnitCounts:
        """Go through the unit's ledger, and total what lies before the end of each budget."""
        count = sum(sum(counts.documents.values()) for counts in record.totals.splits.values())
        ledger = FileColumn(storage.join(self._folder, record.key + LEDGER_SUFFIX), LEDGER, count)
        totals, before = UnitCounts(), [split.seen for split in self._splits]
        for lines in ledger.chunks(CHUNK_DOCUMENTS):
            stored = np.flatnonzero(lines["outcome"] == KEPT)
            if self._seen is not None:
                lines["outcome"][stored[self._seen.repeats(lines["hash"][stored])]] = DUPLICATE
            live = self._within_budget(lines)
            totals.add_lines(lines[live])
            if self._seen is not None:
                kept = live & (lines["outcome"] == KEPT)
                self._seen.add(lines["hash"][kept])
                for number, split in enumerate(self._splits):
                    own = stored[lines["split"][stored] == number]
                    split.kept.append(before[number] + np.flatnonzero(kept[own]))
                    before[number] += len(own)
        return totals

    def _within_budget(self, lines: Array) -> Array:
        sizes = [
            np.where((lines["split"] == n) & (lines["outcome"] == KEPT), lines["tokens"], 0)
            for n in range(len(self._splits))
        ]
        stops = np.array([_budget_stop(split, own) for split, own in zip(self._splits, sizes, strict=True)])
        if self._first_ends_all:
            stops = np.minimum(stops, stops[0])
        for split, own, stop in zip(self._splits, sizes, stops, strict=True):
            if split.remaining_tokens is not None:
                split.remaining_tokens -= int(own[:stop].sum())
                split.is_open = split.is_open and split.remaining_tokens > 0 and stop == len(lines)
        if self._first_ends_all and not self._splits[0].is_open:
            for split in self._splits:
                split.is_open = False
        limits = stops[lines["split"]]
        if self._splits_by_ratio:  # these belong to no split, and count for as long as any is read
            limits[np.isin(lines["outcome"], (EMPTY, REJECTED))] = stops.max()
        return np.asarray(np.arange(len(lines)) < limits)

    def why_empty(self) -> dict[str, str]:
        """Name the option that is to blame for each split that got no document."""
        reasons, any_kept = {}, any(split.counts.documents["kept"] for split in self._splits)
        for name, split in zip(self._names, self._splits, strict=True):
            if not split.is_open and split.remaining_tokens is not None:
                reasons[name] = "its first document is larger than --max-tokens."
            elif self._splits_by_ratio and any_kept:
                reasons[name] = "--split-ratios gave it no document. Raise its share, or add input."
        return reasons

    def finish(self) -> dict[str, TokenizedSplit]:
        spools, source_split = spools_in(self._folder), {}
        self._seen = None  # its file must be closed before the work folder can be removed on NFS
        for name, split in zip(self._names, self._splits, strict=True):
            kept = split.kept.finish()
            data, temp_shards = join_splits(split.parts), split.temp_shards
            if split.counts.documents["duplicate"] and split.parts:
                data, temp_shards = select(data, kept.chunks(CHUNK_DOCUMENTS), spools), []
            else:
                data = head(data, split.counts.tokens["kept"])
            if not split.counts.seen["untrained_tokens"]:
                data = replace(data, mask=None)
            source_split[name] = TokenizedSplit(data, split.counts, self._folder, temp_shards)
        return source_split


def _budget_stop(split: _GrowingSplit, sizes: Array) -> int:
    """Find the first line past the budget: the first that does not fit, or the one after it is full."""
    if not split.is_open or split.remaining_tokens is None:
        return len(sizes) * split.is_open
    totals = np.cumsum(sizes)
    at = int(np.searchsorted(totals, split.remaining_tokens))
    return at + int(at < len(sizes) and totals[at] == split.remaining_tokens)
