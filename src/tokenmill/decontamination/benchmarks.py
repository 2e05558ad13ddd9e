"""Reading benchmarks in any input format, and accounting for their items."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash

from tokenmill import sources, storage
from tokenmill.dataset.columns import Array
from tokenmill.decontamination import folding, index
from tokenmill.decontamination.parts import parts_of, sought_parts, stock_texts
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.progress import Notices
from tokenmill.sources.keys import listed
from tokenmill.values import short_names


class _Item(NamedTuple):
    text: str
    is_question: bool
    benchmark: str
    record: int  # its number in the benchmark, since a line of JSON may hold many
    file: str
    line: int
    field: str


@dataclass(frozen=True)
class Benchmarks:
    index: index.ItemIndex
    items: list[_Item]
    counts: dict[str, dict[str, Any]]  # by benchmark, for the manifest
    content_hash: str  # of all that decides a match

    def describe(self, match: Array) -> dict[str, Any]:
        item = self.items[match["item"]]
        return {
            "benchmark": item.benchmark,
            "item": f"{item.file}:{item.line}",
            "field": item.field,
            "words": index.words_at(item.text, int(match["start"]), int(match["stop"])),
        }


def _records(path: str) -> Iterator[tuple[str, int, Any]]:
    options = sources.ReadOptions(whole_records=True)
    inputs = sources.find_inputs({"test": path}, options)
    for task in sources.cut(inputs, options, 1 << 40):
        for unit in sources.units(task, options):
            for batch in sources.read(unit, options):
                for reject in batch.rejects[:1]:
                    file = storage.redact(inputs.sources[task.sources[reject.source]].path or path)
                    raise TokenmillError(f"The benchmark {file}, line {reject.line}: {reject.reason}")
                names = [inputs.sources[task.sources[source]].name for source in batch.source.tolist()]
                if batch.texts is None:
                    yield from zip(names, batch.line.tolist(), batch.records or (), strict=True)
                    continue
                for name, text in zip(names, batch.texts.to_pylist(), strict=True):
                    yield from (
                        (name, at, line) for at, line in enumerate(text.split("\n"), 1) if line.strip()
                    )


def _read_items(name: str, path: str, room: int) -> tuple[list[_Item], int, int]:
    """Return a benchmark's items, how many records it has, and the bytes of their text."""
    places, records, size = [], [], 0
    for file, line, record in _records(path):
        places.append((file, line))
        records.append(parts_of(record))
        size += sum(len(part.text.encode(errors="replace")) + 1 for part in records[-1])
        if size > room:
            raise UsageError(
                f"--decontaminate takes {index.MOST_LETTERS // 10**6} MB of text, and with {name} there is "
                "more. Give it only the benchmarks' test sets."
            )
    stock = stock_texts(records)
    items = [
        _Item(part.text.encode(errors="replace").decode(), asks, name, number, *places[number], part.field)
        for number, parts in enumerate(records)
        for part, asks in sought_parts(parts, stock)
    ]
    return items, len(records), size


def read_benchmarks(paths: Sequence[str], notices: Notices) -> Benchmarks:
    """Index the benchmarks. Each path is one, of as many files as it names."""
    items, records, room = [], {}, index.MOST_LETTERS
    for name, path in dict(zip(short_names(paths), paths, strict=True)).items():
        own, records[name], size = _read_items(name, path, room)
        items += sorted(own, key=lambda item: not item.is_question)
        room -= size
    folded = index.fold_items([item.text for item in items])
    # An item that is given several times must not pass for wording that many share.
    keys = [
        (item.benchmark, text.translate(None, folding.BREAKS))
        for item, text in zip(items, folded, strict=True)
    ]
    firsts: dict[tuple[str, bytes], int] = {}
    for at, key in enumerate(keys):
        firsts.setdefault(key, at)
    distinct, texts = [items[at] for at in firsts.values()], [folded[at] for at in firsts.values()]
    are_questions = np.array([item.is_question for item in distinct], bool)
    sizes = list(Counter(item.benchmark for item in distinct).values())
    built = index.index_items(texts, are_questions, sizes)
    is_indexed = dict(zip(firsts, built.is_indexed.tolist(), strict=True))
    indexed = [item for item, key in zip(items, keys, strict=True) if is_indexed[key]]
    counts = {name: _count(name, count, indexed, notices) for name, count in records.items()}
    content = xxhash.xxh3_128(b"\0".join(texts) + are_questions.tobytes() + str(sizes).encode())
    return Benchmarks(built, distinct, counts, content.hexdigest())


def _count(name: str, records: int, indexed: list[_Item], notices: Notices) -> dict[str, Any]:
    own = [item for item in indexed if item.benchmark == name]
    fields = list(dict.fromkeys(item.field for item in own))
    short = records - len({item.record for item in own if item.is_question})
    if not records:
        raise TokenmillError(f"The benchmark {name} holds no item. Check what --decontaminate names.")
    if short:
        notices.add(
            f"Items of {name} that are too short to index: {short:,} of {records:,}. Their question has "
            f"under {index.FEWEST_WORDS} words, or only shared wording, and documents that quote it are "
            f"kept. The fields indexed: {listed(fields)}."
        )
    return {"items": records, "too_short": short, "fields": fields}
