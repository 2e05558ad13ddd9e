"""Reading benchmarks in any input format, and choosing which of their fields to look for."""

import functools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash

from tokenmill import sources, storage
from tokenmill.dataset.columns import Array
from tokenmill.decontamination import folding, index
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.progress import Notices
from tokenmill.sources.content import METADATA_NAME, QUESTION_NAME
from tokenmill.sources.keys import fold, listed
from tokenmill.sources.shapes import is_message
from tokenmill.values import short_names

_OTHER_QUESTION_NAME = re.compile(r"stem|turns|sentence\d?|premise|hypothesis")
_ANSWER_NAME = re.compile(r"(.*_)?(answer|solution|response|completion|output|target|explanation)(_?text)?")
_DEEPEST = 4


class _Item(NamedTuple):
    text: str
    is_question: bool
    benchmark: str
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


def _strings(value: Any, field: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], str]]:
    if isinstance(value, str | bytes):
        yield field or ("text",), value if isinstance(value, str) else value.decode(errors="replace")
    elif len(field) > _DEEPEST:
        return
    elif is_message(value):
        role = fold(value.get("role", value.get("from")))
        if name := {"user": "question", "human": "question", "assistant": "answer", "gpt": "answer"}.get(
            role
        ):
            for inner, text in _strings(value.get("content", value.get("value"))):
                yield from [((*field, name), text)] * (inner[-1] != "type")
    elif isinstance(value, dict):
        for key, inner in value.items():
            if isinstance(inner, str):
                yield (*field, str(key)), inner
            else:
                yield from _strings(inner, (*field, str(key)))
    elif isinstance(value, list):
        for inner in value:
            yield from _strings(inner, field)


@functools.lru_cache(maxsize=1024)
def _role(field: tuple[str, ...]) -> str:
    # In {"question": {"text": ...}} it is the outer key that tells.
    name = fold(field[-2] if field[1:] and fold(field[-1]) == "text" else field[-1]).replace(" ", "_")
    if QUESTION_NAME.fullmatch(name) or _OTHER_QUESTION_NAME.fullmatch(name):
        return "question"
    return "answer" if _ANSWER_NAME.fullmatch(name) else "label" if METADATA_NAME.fullmatch(name) else "other"


def _parts(record: Any) -> list[tuple[str, str, bool]]:
    """Return the fields to look for. Beside a question, the rest may be a passage that anyone has quoted."""
    found = [(field, text, _role(field)) for field, text in _strings(record) if text.strip()]
    asking = "question" if any(role == "question" for *_, role in found) else "other"
    return [
        (".".join(field), text, role == asking) for field, text, role in found if role in (asking, "answer")
    ]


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


def read_benchmarks(paths: Sequence[str], notices: Notices) -> Benchmarks:
    """Index the benchmarks. Each path is one, of as many files as it names."""
    items, records, size = [], Counter[str](), 0
    names = short_names(paths)
    for name, path in zip(names, paths, strict=True):
        for file, line, record in _records(path):
            records[name] += 1
            for field, text, is_question in _parts(record):
                items.append(
                    _Item(text.encode(errors="replace").decode(), is_question, name, file, line, field)
                )
                size += len(items[-1].text.encode()) + 1
            if size > index.MOST_LETTERS:
                raise UsageError(
                    f"--decontaminate takes {index.MOST_LETTERS // 10**6} MB of questions and answers, and "
                    f"with {name} there is more. Give it only the benchmarks' test sets."
                )
    folded = index.fold_items([item.text for item in items])
    # An item that is given several times must not pass for wording that many share.
    keys = [text.translate(None, folding.BREAKS) for text in folded]
    firsts: dict[bytes, int] = {}
    for at in sorted(range(len(items)), key=lambda at: not items[at].is_question):
        firsts.setdefault(keys[at], at)
    distinct = [items[at] for at in firsts.values()]
    are_questions = np.array([item.is_question for item in distinct], bool)
    built = index.index_items([folded[at] for at in firsts.values()], are_questions)
    is_indexed = dict(zip(firsts, built.is_indexed.tolist(), strict=True))
    indexed = [item for item, key in zip(items, keys, strict=True) if is_indexed[key]]
    counts = {name: _count(name, records[name], indexed, notices) for name in names}
    content = xxhash.xxh3_128(b"\0".join(folded[at] for at in firsts.values()) + are_questions.tobytes())
    return Benchmarks(built, distinct, counts, content.hexdigest())


def _count(name: str, records: int, indexed: list[_Item], notices: Notices) -> dict[str, Any]:
    own = [item for item in indexed if item.benchmark == name]
    fields = list(dict.fromkeys(item.field for item in own))
    short = records - len({(item.file, item.line) for item in own if item.is_question})
    if not records:
        raise TokenmillError(f"The benchmark {name} holds no item. Check what --decontaminate names.")
    if short:
        notices.add(
            f"Items of {name} that are too short to index: {short:,} of {records:,}. Their question has "
            f"under {index.FEWEST_WORDS} words, or only shared wording, and documents that quote it are "
            f"kept. The fields indexed: {listed(fields)}."
        )
    return {"items": records, "too_short": short, "fields": fields}
