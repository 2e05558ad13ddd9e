"""Deciding, in input order, which tokenized documents are kept, and in which split."""

import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import numpy as np
import xxhash

from tokenmill import storage
from tokenmill.dataset.columns import Array, FileColumn, grouped
from tokenmill.dataset.joining import head, join_splits, relocated
from tokenmill.dataset.split import END, Split
from tokenmill.dataset.spool import Spool
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.options import BuildOptions
from tokenmill.packing.select import CHUNK_DOCUMENTS, select
from tokenmill.pipeline.checkpoint import scratch_folder, spools_in
from tokenmill.pipeline.select import split_values
from tokenmill.pipeline.select.dedup import SeenHashes
from tokenmill.pipeline.select.exclusions import Excluder
from tokenmill.pipeline.select.filters import CONTAMINATED, DUPLICATE, EMPTY, FILTERED, KEPT, REJECTED
from tokenmill.pipeline.select.ledger import LEDGER, LEDGER_SUFFIX, REJECTS_SUFFIX, UnitCounts, UnitRecord
from tokenmill.pipeline.select.rejects import RejectList, read_rejects
from tokenmill.pipeline.tokenized import Counts, TempShard, TokenizedSplit
from tokenmill.sources import FieldSurvey, InputFile, Inputs, Task, refuse_absent_fields

_MOST_FILTERED_VALUES = 10_000  # that are counted apart, in case a later document has one


@dataclass
class _Store:
    """The temporary shards of one base split: one of the input's, or of --split-ratios."""

    documents: int = 0
    temp_shards: list[TempShard] = field(default_factory=list)
    parts: list[Split] = field(default_factory=list)


@dataclass
class _GrowingSplit:
    """A split while its units come in."""

    base: int
    value: str | None  # under --split-by. There a split without one only counts the lines that have none
    remaining_tokens: int | None  # tokens that still fit
    kept: Spool  # where documents are picked one by one: indices into those of its store
    is_open: bool = True
    counts: Counts = field(default_factory=Counts)


class Selection:
    """Takes the units in input order, and knows when each split has enough."""

    def __init__(
        self,
        folder: str,
        dtype: str,
        inputs: Inputs,
        bases: tuple[str, ...],
        options: BuildOptions,
        excluder: Excluder,
        check_name: Callable[[str], None],
    ) -> None:
        self._folder, self._dtype = folder, dtype  # of the temporary shards
        self._inputs, self._bases, self._options = inputs, bases, options
        self._excluder, self._check_name = excluder, check_name
        self.rejects = RejectList(options.on_error, options.max_rejects)
        self._first_ends_all = isinstance(options.max_tokens, int) and options.split_ratios is not None
        self._picks = bool(options.dedup or options.dedup_against or options.split_by)
        self._stores = [_Store() for _ in bases]
        self._splits: list[_GrowingSplit] = []  # for each value, one for each base
        self._first_split: dict[str | None, int] = {}  # by value
        self._add_splits(None)
        self._filtered: Counter[tuple[str | None, int]] = Counter()  # under --split-by, by value and base
        self._seen = SeenHashes(scratch_folder(folder)) if options.dedup else None
        self._lines_before: Counter[int] = Counter()
        self._keys = xxhash.xxh3_128()
        self.survey = FieldSurvey()
        self.by_source = np.zeros((len(inputs.sources), 2), np.int64)  # documents, tokens

    def _add_splits(self, value: str | None) -> None:
        if len(self._first_split) > split_values.MOST_VALUES:
            raise split_values.too_many_values(self._options.split_by, list(filter(None, self._first_split)))
        self._first_split[value], budget = len(self._splits), self._options.max_tokens
        for number, base in enumerate(self._bases):
            if value is None and self._options.split_by:
                tokens = None
            elif isinstance(budget, dict):
                stem = value and split_values.plain_name(value, self._check_name)
                tokens = budget.get(split_values.split_name(stem, base, self._bases) if stem else base)
            else:
                tokens = None if number else budget
            self._splits.append(
                _GrowingSplit(number, value, tokens, Spool(END, scratch=scratch_folder(self._folder)))
            )

    def _fed_by(self, input_split: str) -> list[_GrowingSplit]:
        """Under --split-by these have no budget, since any record may have a new value."""
        if self._options.split_ratios:
            return self._splits[: 1 if self._first_ends_all else len(self._bases)]
        return [self._splits[self._bases.index(input_split)]]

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
        totals = record.totals if self._takes_whole(record) else self._sift(task, record, first_line)
        rejected = sum(counts.documents.get("rejected", 0) for counts in totals.splits.values())
        if rejected:
            listed = read_rejects(storage.join(self._folder, record.key + REJECTS_SUFFIX))
            for source, line, reason in itertools.islice(listed, rejected):
                self._reject(self._inputs.sources[task.sources[source]], first_line + line, reason)
        for number, counts in totals.splits.items():
            split = self._splits[number]
            split.counts.add(counts)
            if totals is record.totals and split.remaining_tokens is not None:
                split.remaining_tokens -= counts.tokens.get("kept", 0)
        for source, kept in totals.sources.items():
            self.by_source[task.sources[source]] += kept
        used = {
            self._splits[number].base
            for number, counts in totals.splits.items()
            if counts.documents.get("kept")
        }
        for temp_shard in record.temp_shards:
            if temp_shard.split in used:
                store, part = self._stores[temp_shard.split], temp_shard.open(self._folder, self._dtype)
                store.temp_shards.append(temp_shard)
                store.parts.append(relocated(part, task.sources[0], first_line))
                store.documents += temp_shard.documents

    def _reject(self, source: InputFile, line: int, reason: str) -> None:
        try:
            self.rejects.add(source, line, reason)
        except TokenmillError:
            if self._options.split_by and self._options.split_by not in self.survey.consulted:
                refuse_absent_fields(self.survey, self._options)  # which is the likelier cause
            raise

    def _takes_whole(self, record: UnitRecord) -> bool:
        def fits(split: _GrowingSplit, counts: Counts) -> bool:
            room = split.remaining_tokens
            return split.is_open and (room is None or counts.tokens.get("kept", 0) < room)

        return not self._picks and all(
            fits(self._splits[number], counts) and not counts.documents.get("contaminated")
            for number, counts in record.totals.splits.items()
        )

    def _sift(self, task: Task, record: UnitRecord, first_line: int) -> UnitCounts:
        """Go through the unit's ledger, and total what lies before the end of each budget."""
        count = sum(sum(counts.documents.values()) for counts in record.totals.splits.values())
        ledger = FileColumn(storage.join(self._folder, record.key + LEDGER_SUFFIX), LEDGER, count)
        totals, before = UnitCounts(), [store.documents for store in self._stores]
        for lines in ledger.chunks(CHUNK_DOCUMENTS):
            if self._options.split_by:
                lines = self._by_value(lines, [None, *record.values])
            stored, places = np.flatnonzero(lines["outcome"] == KEPT), np.zeros(len(lines), np.int64)
            for base, own in grouped(lines["split"][stored] % len(self._bases)):
                places[stored[own]] = before[base] + np.arange(len(own))
                before[base] += len(own)
            if self._options.dedup_against:
                lines["outcome"][stored[self._excluder.were_earlier(lines["token_hash"][stored])]] = DUPLICATE
            if self._seen is not None:
                lines["outcome"][stored[self._seen.repeats(lines["hash"][stored])]] = DUPLICATE
            live = self._within_budget(lines)
            totals.add_lines(lines[live])
            for line in lines[live & (lines["outcome"] == CONTAMINATED)]:
                file = self._inputs.sources[task.sources[line["source"]]].name
                self._excluder.note_match(line["match"], file=file, line=first_line + int(line["line"]))
            kept = np.flatnonzero(live & (lines["outcome"] == KEPT))
            if self._seen is not None:
                self._seen.add(lines["hash"][kept])
            for number, own in grouped(lines["split"][kept]) if self._picks else ():
                self._splits[number].kept.append(places[kept[own]])
        return totals

    def _by_value(self, lines: Array, values: list[str | None]) -> Array:
        """Give each line its value's split. Filtered ones are only counted, since they make no split."""
        is_filtered = lines["outcome"] == FILTERED
        pairs = zip(lines["value"][is_filtered].tolist(), lines["split"][is_filtered].tolist(), strict=True)
        for (number, base), count in Counter(pairs).items():
            key = values[number], base
            is_apart = key in self._filtered or len(self._filtered) < _MOST_FILTERED_VALUES
            self._filtered[key if is_apart else (None, 0)] += count
        lines = np.compress(~is_filtered, lines)
        for number, own in grouped(lines["value"]):
            if values[number] not in self._first_split:
                self._add_splits(values[number])
            lines["split"][own] += self._first_split[values[number]]
        return lines

    def _within_budget(self, lines: Array) -> Array:
        stops, width = np.zeros(len(self._splits), np.int64), len(self._bases)
        for number, split in enumerate(self._splits):
            stops[number] = len(lines) * split.is_open
            if split.is_open and split.remaining_tokens is not None:
                sizes = np.where((lines["split"] == number) & (lines["outcome"] == KEPT), lines["tokens"], 0)
                stops[number] = stop = _budget_stop(split.remaining_tokens, sizes)
                split.remaining_tokens -= int(sizes[:stop].sum())
                split.is_open = split.remaining_tokens > 0 and stop == len(lines)
            elif self._first_ends_all:
                first = number - number % width
                stops[number], split.is_open = stops[first], self._splits[first].is_open
        limits = stops[lines["split"]]
        if self._options.split_ratios and not self._options.split_by:
            # These belong to no split, and count for as long as any is read.
            limits[np.isin(lines["outcome"], (EMPTY, REJECTED, FILTERED))] = stops.max()
        return np.asarray(np.arange(len(lines)) < limits)

    def stems(self) -> dict[str, str]:
        """Return what each value of --split-by is called in the names of its splits."""
        return split_values.stems(sorted(filter(None, self._first_split)), self._bases, self._check_name)

    def _named(self) -> dict[str, _GrowingSplit]:
        if not (stems := self.stems()):
            return dict(zip(self._bases, self._splits, strict=True))
        return {
            split_values.split_name(stem, base, self._bases): self._splits[self._first_split[value] + number]
            for value, stem in stems.items()
            for number, base in enumerate(self._bases)
        }

    def why_empty(self) -> dict[str, str]:
        """Name the option that is to blame for each split that got no document."""
        reasons, any_kept = {}, any(split.counts.documents["kept"] for split in self._splits)
        for name, split in self._named().items():
            if not split.is_open and split.remaining_tokens is not None:
                reasons[name] = "its first document is larger than --max-tokens."
            elif self._options.split_ratios and any_kept:
                reasons[name] = "--split-ratios gave it no document. Raise its share, or add input."
        return reasons

    def _count_the_rest(self, first: _GrowingSplit) -> None:
        """Count the lines whose value made no split in the first one."""
        for (value, base), count in self._filtered.items():
            split = (
                self._splits[self._first_split[value] + base]
                if value and value in self._first_split
                else first
            )
            split.counts.documents["filtered"] += count
        for split in self._splits[: len(self._bases)] if first.value else ():
            first.counts.add(split.counts)

    def _check_budgets(self, named: dict[str, _GrowingSplit]) -> None:
        budget = self._options.max_tokens
        for name in budget if isinstance(budget, dict) and len(self._first_split) > 1 else ():
            if name not in named or named[name].remaining_tokens is None:
                raise UsageError(
                    f"--max-tokens names the split {name!r}, and the splits are {', '.join(named)}. "
                    "Finished work is kept."
                )

    def finish(self) -> dict[str, TokenizedSplit]:
        spools, named, finished = spools_in(self._folder), self._named(), {}
        self._seen = None  # its file must be closed before the work folder can be removed on NFS
        self._check_budgets(named)
        self._count_the_rest(next(iter(named.values())))
        joined = [join_splits(store.parts) for store in self._stores]
        for name, split in named.items():
            kept, data = split.kept.finish(), joined[split.base]
            temp_shards = self._stores[split.base].temp_shards
            if temp_shards and (split.value or split.counts.documents["duplicate"]):
                data, temp_shards = select(data, kept.chunks(CHUNK_DOCUMENTS), spools), []
            else:
                data = head(data, split.counts.tokens["kept"])
            if not split.counts.seen["untrained_tokens"]:
                data = replace(data, mask=None)
            finished[name] = TokenizedSplit(data, split.counts, self._folder, temp_shards)
        return finished


def _budget_stop(remaining_tokens: int, sizes: Array) -> int:
    """Find the first line past the budget: the first that does not fit, or the one after it is full."""
    totals = np.cumsum(sizes)
    at = int(np.searchsorted(totals, remaining_tokens))
    return at + int(at < len(sizes) and totals[at] == remaining_tokens)
