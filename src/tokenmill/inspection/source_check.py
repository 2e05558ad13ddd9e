"""`verify --against-source`: the reference's ids for a sample of the source must be in the dataset."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from tokenmill import sources, storage
from tokenmill.errors import TokenmillError
from tokenmill.inspection.searching import Wanted, not_found
from tokenmill.inspection.subject import Subject
from tokenmill.inspection.verifying import Progress, Verdict, begin_reading
from tokenmill.inspection.vocabulary import find_tokenizer
from tokenmill.store.manifest import Manifest
from tokenmill.tokenizer import Tokenizer, open_encoder

T = TypeVar("T")

_DOCUMENTS, _FILES, _PLACES_IN_A_FILE = 256, 16, 4
_UNIT_BYTES = 1 << 20
_NAMED = 5
# A document that one of these rules dropped is never sampled, or is in the dataset all the same.
_HARMLESS_RULES = ("empty", "rejected", "nothing_to_train", "duplicate")


@dataclass(frozen=True)
class _File:
    name: str
    path: str
    taken: int | None = None  # where a budget ended the reading: how many documents it gave


def check_against_source(subject: Subject, folder: str, verdict: Verdict, progress: Progress) -> None:
    manifest, tokenizer = subject.manifest, find_tokenizer(subject)
    options = manifest.options if manifest else {}
    names = {field.name for field in dataclasses.fields(sources.ReadOptions)}
    reading = sources.ReadOptions(
        **{name: options[name] for name in names & options.keys()}, prefer_chat="chat_template" in options
    )
    folder = storage.resolve(folder)
    files = _spread(_source_files(subject, folder, reading), _FILES)
    wanted = [
        item
        for file in files
        for item in _sample(file, _DOCUMENTS // len(files), reading, tokenizer, manifest)
    ]
    if not wanted:
        raise TokenmillError(f"{storage.redact(folder)} holds no document to compare the dataset with.")
    missing = wanted
    for split in subject.open_all():
        if missing and not (subject.is_derived(split.name) and len(subject.stored.files) > 1):
            missing = not_found(split.data, missing, begin_reading(progress, "Searching", split))
    found = len(wanted) - len(missing)
    verdict.notes.append(f"Encoded {len(wanted):,} source documents with the reference, and found {found:,}.")
    if not missing:
        return
    places = ", ".join(item.place for item in missing[:_NAMED]) + (" and more" if missing[_NAMED:] else "")
    problem = f"The reference's ids are not in the dataset for {places}."
    if found and len(missing) <= _may_be_missing(subject, len(missing)):
        verdict.warnings.append(f"{problem} That is as it should be if they were dropped or cut short.")
    else:
        verdict.faults.append(f"{problem} The source has changed, or it was tokenized wrongly.")


def _may_be_missing(subject: Subject, unknown: int) -> int:
    """How many documents the build left out or cut short, or `unknown` where no accounts say so."""
    manifest = subject.manifest
    if manifest is None or manifest.command != "build":
        return unknown
    is_partial = "max_tokens" in manifest.options or len(subject.stored.files) < len(manifest.splits)
    if "split_ratios" in manifest.options and is_partial:
        return unknown
    count = 0
    for split in (manifest.splits[name] for name in subject.stored.files):
        dropped = split.document_accounts.dropped if split.document_accounts else {}
        count += sum(lost for rule, lost in dropped.items() if rule not in _HARMLESS_RULES)
        count += split.counts.get("truncated_conversations", 0) + (
            "remainder" in split.token_accounts.dropped
        )
    return count


def _spread(items: Sequence[T], count: int) -> list[T]:
    """Evenly spaced, from the first to the last."""
    places = np.linspace(0, len(items) - 1, min(count, len(items))).round().astype(np.int64)
    return [items[at] for at in places]


def _source_files(subject: Subject, folder: str, reading: sources.ReadOptions) -> list[_File]:
    manifest, found = subject.manifest, storage.info(folder)
    if (
        manifest is None
        or not (found and found.is_folder)
        or all(item.stamp is None for item in manifest.inputs)
    ):
        inputs = sources.find_inputs([folder], reading, exclude=[subject.stored.folder])
        return [_File(source.name, source.path) for source in inputs.sources if source.path]
    has_budget, is_dealt = "max_tokens" in manifest.options, "split_ratios" in manifest.options
    any_split = is_dealt or manifest.command != "build" or all(map(subject.is_derived, subject.stored.files))
    return [
        _File(item.name, storage.join(folder, item.name), item.documents if has_budget else None)
        for item in manifest.inputs
        if item.stamp is not None and item.tokens and (any_split or item.split in subject.stored.files)
    ]


def _sample(
    file: _File, count: int, reading: sources.ReadOptions, tokenizer: Tokenizer, manifest: Manifest | None
) -> Iterator[Wanted]:
    if ".." in file.name.split("/") or not storage.exists(file.path):
        raise TokenmillError(
            f"{storage.redact(file.path)} is missing. Give --against-source the folder of {file.name}."
        )
    tasks = list(sources.cut(sources.find_inputs({"train": [file.path]}, reading), reading, _UNIT_BYTES))
    chosen = _spread(tasks, _PLACES_IN_A_FILE if file.taken is None else 1)
    for task in chosen:
        batches = (batch for unit in sources.units(task, reading) for batch in sources.read(unit, reading))
        if batch := next(filter(len, batches), None):
            picked = _spread(range(len(batch))[: file.taken], count // len(chosen))
            # A byte range counts lines from its own start.
            has_lines = task is tasks[0] or not batch.line_count
            places = [
                f"{file.name}:{batch.line[at]}" if has_lines else f"a line of {file.name}" for at in picked
            ]
            yield from _encode(batch, picked, places, tokenizer, manifest)


def _encode(
    batch: sources.Batch,
    picked: list[int],
    places: list[str],
    tokenizer: Tokenizer,
    manifest: Manifest | None,
) -> Iterator[Wanted]:
    options = manifest.options if manifest else {}
    mode: Any = options.get("special_tokens", "parse")
    if batch.records is None:
        assert batch.texts is not None
        encoder = open_encoder(tokenizer, "reference", special_tokens=mode, check="sample", threads=1)
        texts = encoder.encode(batch.texts.take(picked))
        for place, (start, stop) in zip(places, pairwise(texts.offsets), strict=True):
            if stop > start:
                yield _as_stored(Wanted(place, texts.ids[start:stop]), manifest)
        return
    from tokenmill import chat

    chats = chat.encode_records(
        [batch.records[at] for at in picked],
        tokenizer,
        open_encoder(tokenizer, "reference", special_tokens="parse", check="sample", threads=1),
        chat.resolve_chat(tokenizer, options.get("chat_template"), options.get("train_on", "assistant")),
        eod=None,
        bos=None,
        special_tokens=mode,
    )
    for record, (start, stop) in zip(chats.kept, pairwise(chats.offsets), strict=True):
        if chats.mask[start:stop].any():
            yield _as_stored(Wanted(places[record], chats.ids[start:stop], chats.mask[start:stop]), manifest)


def _as_stored(item: Wanted, manifest: Manifest | None) -> Wanted:
    """A text between its BOS and separator, and no longer than the piece that best-fit keeps together."""
    if manifest is None:
        return item
    if item.mask is None:
        before, after = ([id] if id is not None else [] for id in (manifest.bos, manifest.eod))
        before, after = (after + before, []) if manifest.format == "llmc" else (before, after)
        item = replace(item, ids=np.array([*before, *item.ids.tolist(), *after]))
    if manifest.pack == "best-fit" and item.mask is None:
        return replace(item, ids=item.ids[: manifest.row_len])
    return item
