"""One batch of documents to tokens, with their separators, and a ledger line for each."""

import functools
from dataclasses import asdict, dataclass, replace
from itertools import compress
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from tokenmill import tokenizer as tokenizers
from tokenmill.dataset.columns import Array, Ints, gather_pieces
from tokenmill.dataset.fingerprint import hash_json
from tokenmill.dataset.split import CONVERSATION, ORIGIN
from tokenmill.decontamination.index import ItemIndex
from tokenmill.options import BuildOptions, Redoes
from tokenmill.pipeline.checkpoint import Shared
from tokenmill.pipeline.executor import library_versions
from tokenmill.pipeline.select.dedup import hash_tokens
from tokenmill.pipeline.select.filters import (
    EMPTY,
    FILTERED,
    KEPT,
    OUTCOMES,
    REJECTED,
    Candidates,
    apply_filters,
)
from tokenmill.pipeline.select.ledger import LEDGER
from tokenmill.sources import Batch, Reject
from tokenmill.sources.batch import join_texts, offsets_of, text_array
from tokenmill.tokenizer import Encoder, Tokenizer
from tokenmill.tokenizer.texts import Texts
from tokenmill.tokenizer.vocabulary import facts

if TYPE_CHECKING:
    from tokenmill.chat import ChatOptions, EncodedChats


@dataclass(frozen=True, kw_only=True)
class EncodeConfig:
    """All that decides what a unit of input becomes."""

    tokenizer: Tokenizer
    engine: str
    options: BuildOptions
    eod: int | None
    bos: int | None
    dtype: str
    chat: "ChatOptions | None"  # None: the tokenizer's default, if a conversation turns up
    splits: tuple[str, ...]  # before --split-by
    benchmarks_hash: str | None = None
    benchmarks: Shared[ItemIndex] | None = None

    @property
    def keeps_ledger(self) -> bool:
        """Whether the driver will go through the documents one by one."""
        options = self.options
        return bool(
            options.dedup
            or options.dedup_against
            or options.decontaminate
            or options.split_by
            or options.max_tokens
        )

    @property
    def identity(self) -> str:
        """A hash of all this, under which finished units are kept."""
        options = [self.options.given(Redoes.TOKENIZING), self.keeps_ledger, bool(self.options.dedup_against)]
        settings = asdict(replace(self, benchmarks=None)) | {
            "tokenizer": self.tokenizer.content_hash,
            "options": options,
        }
        return hash_json([settings, OUTCOMES, str(LEDGER), library_versions()])

    def encoder(self, threads: int, special_tokens: str | None = None) -> Encoder:
        mode = special_tokens or self.options.special_tokens
        return tokenizers.open_encoder(
            self.tokenizer, self.engine, special_tokens=mode, check=self.options.check, threads=threads
        )


@dataclass(frozen=True)
class EncodedDocuments:
    """Whole documents, end to end."""

    tokens: Array
    mask: Array | None
    lengths: Ints
    origins: Array

    def only(self, chosen: Array) -> "EncodedDocuments":
        if chosen.all():
            return self
        runs = np.flatnonzero(np.diff(chosen, prepend=False, append=False)).reshape(-1, 2)
        starts, stops = np.append(0, np.cumsum(self.lengths))[runs].T
        mask = None if self.mask is None else gather_pieces(self.mask, starts, stops - starts)
        tokens = gather_pieces(self.tokens, starts, stops - starts)
        return EncodedDocuments(tokens, mask, self.lengths[chosen], self.origins[chosen])


@dataclass(frozen=True)
class EncodedBatch:
    kept: EncodedDocuments
    lines: Array  # a LEDGER line for each document and each reject, in input order
    rejects: list[Reject]
    values: list[str | None]  # under --split-by, for each of `lines` that is no reject


def encode_batch(batch: Batch, split: str, config: EncodeConfig, threads: int) -> EncodedBatch:
    chats = None if batch.records is None else _encode_conversations(batch.records, config, threads)
    if chats is not None:
        batch, chats = _with_pieces(batch, chats)
    lines = np.zeros(len(batch.line), LEDGER)
    lines["source"], lines["outcome"] = batch.source, EMPTY
    lines["line"] = batch.line
    # A record without content has no hash to be split by, and is counted in the first split.
    lines["split"] = split_index = 0 if config.options.split_ratios else config.splits.index(split)
    lines["repaired_surrogates"][batch.repaired] = 1
    at, texts, tokens, mask, refused = (
        _encode_texts(batch, lines, config, threads)
        if chats is None
        else _account_for(chats, batch, lines, config)
    )
    if batch.is_filtered is not None:
        lines["outcome"][batch.is_filtered] = FILTERED
    if config.options.dedup_against:
        lines["token_hash"][at] = hash_tokens(tokens, np.cumsum(lines["tokens"][at]), config.eod, config.bos)
    lines["text_bytes"][at] = np.diff(offsets_of(texts))
    if config.options.dedup or config.options.split_ratios:
        # The pieces of a conversation share the word that picks a split, and are duplicates only together.
        lines["hash"][at] = hashes = _hash_texts(
            texts if chats is None else chats.whole_texts, config.options.split_seed
        )
        firsts = np.maximum.accumulate(np.where(lines["further_pieces"][at], 0, np.arange(len(at))))
        lines["hash"][at, 1] += (np.arange(len(at)) - firsts).astype(np.uint64)
    if config.options.split_ratios:
        lines["split"][at] = np.searchsorted(
            np.cumsum(list(config.options.split_ratios.values()))[:-1], hashes[:, 0] / 2.0**64, side="right"
        )
    origins = np.zeros(len(at), ORIGIN)
    origins["source"], origins["line"] = batch.source[at], batch.line[at]
    origins["flags"] = (lines["conversations"] | lines["further_pieces"])[at] * CONVERSATION
    kept = EncodedDocuments(tokens, mask, lines["tokens"][at], origins).only(lines["outcome"][at] == KEPT)
    values = list(batch.split_values or ()) if config.options.split_by else []
    values = list(compress(values, (lines["outcome"] != REJECTED).tolist())) if values else []
    if batch.rejects:
        unread = np.zeros(len(batch.rejects), LEDGER)
        unread["split"], unread["outcome"] = split_index, REJECTED
        lines = np.insert(lines, [reject.after for reject in batch.rejects], unread)
    return EncodedBatch(
        kept, lines, sorted([*batch.rejects, *refused], key=lambda reject: reject.after), values
    )


# Which documents were encoded, their texts, their tokens and mask, and the documents that were refused.
_Encoded = tuple[Ints, Any, Array, Array | None, list[Reject]]


def _encode_texts(batch: Batch, lines: Array, config: EncodeConfig, threads: int) -> _Encoded:
    assert batch.texts is not None
    offsets = offsets_of(batch.texts)
    at = np.flatnonzero(np.diff(offsets))
    texts = text_array(batch.texts.buffers()[2], np.append(offsets[at], offsets[-1]))
    encoded = config.encoder(threads).encode(texts)
    lengths = np.diff(encoded.offsets)
    lines["outcome"][at] = apply_filters(
        Candidates(texts, lengths, lengths, False, _find_benchmarks(texts, lines, at, config)), config.options
    )
    lines["tokens"][at] = lengths + (config.eod is not None) + (config.bos is not None)
    lines["checked_documents"][at[encoded.checked]] = 1
    lines["reference_documents"][at[encoded.routed]] = 1
    control = tokenizers.find_control(config.tokenizer, encoded.ids)
    holders = np.searchsorted(encoded.offsets, control, side="right") - 1
    unknown = _count_unspellable(lines, at, texts, encoded.ids, encoded.offsets, config)
    is_control = facts(config.tokenizer).unknown_id in config.tokenizer.control.values()
    lines["control_tokens"][at] = np.bincount(holders, minlength=len(at)) - unknown * is_control
    lines["separators_inside"][at] = np.bincount(
        holders[encoded.ids[control] == config.eod], minlength=len(at)
    )
    lines["blank_documents"][at[_blank(texts)]] = 1
    if config.bos is not None:
        filled = np.flatnonzero(lengths)
        lines["repeated_bos"][at[filled]] = encoded.ids[encoded.offsets[filled]] == config.bos
    tokens = _wrap(encoded.ids.astype(config.dtype, copy=False), encoded.offsets, config.bos, config.eod)
    return at, texts, tokens, None, []


def _find_benchmarks(texts: Any, lines: Array, at: Ints, config: EncodeConfig) -> Any:
    """Note what each document quotes, and return which quote anything."""
    if config.benchmarks is None:
        return False
    lines["match"][at] = matches = config.benchmarks.get().find(Texts.from_arrow(texts))
    return matches["stop"] > 0


def _blank(texts: Any) -> Ints:
    """Find the documents that are only white space. None may be empty."""
    if not len(texts):
        return np.empty(0, np.int64)
    data, offsets = np.frombuffer(texts.buffers()[2], np.uint8), offsets_of(texts)
    spread = offsets[:-1, None] + (np.diff(offsets)[:, None] - 1) * np.arange(4) // 3
    likely = np.flatnonzero((data[spread] <= ord(" ")).all(axis=1))
    return likely[[data[offsets[at] : offsets[at + 1]].tobytes().isspace() for at in likely.tolist()]]


def _count_unspellable(
    lines: Array, at: Ints, texts: Any, ids: Array, offsets: Ints, config: EncodeConfig
) -> Ints:
    """Note what the vocabulary cannot spell. Returns each document's unknown tokens."""
    unknown = tokenizers.count_unknown_tokens(
        config.tokenizer, texts, ids, offsets, config.options.special_tokens
    )
    lines["unknown_tokens"][at] = unknown
    lines["lost_characters"][at] = tokenizers.count_lost_characters(config.tokenizer, texts)
    return unknown


def _wrap(ids: Array, offsets: Ints, before: int | None, after: int | None) -> Array:
    """Put ids around each document. Arrow copies whole documents, where `numpy.insert` goes by token."""
    if (before is None and after is None) or len(offsets) == 1:
        return ids
    # Built from buffers, since `pa.scalar` would import pandas, which takes longer than a small build.
    documents = text_array(pa.py_buffer(ids), offsets * ids.itemsize)
    head, tail, nothing = join_texts(
        [b"" if id is None else ids.dtype.type(id).tobytes() for id in (before, after, None)]
    )
    joined = pc.binary_join_element_wise(head, documents, tail, nothing)
    count = len(ids) + len(documents) * ((before is not None) + (after is not None))
    return np.frombuffer(joined.buffers()[2], ids.dtype, count)


def _encode_conversations(records: list[Any], config: EncodeConfig, threads: int) -> "EncodedChats":
    from tokenmill import chat

    options = config.chat or chat.resolve_chat(config.tokenizer, None, config.options.train_on)
    encoder = config.encoder(threads, "parse")
    return chat.encode_records(
        records,
        config.tokenizer,
        encoder,
        options,
        eod=config.eod,
        bos=config.bos,
        special_tokens=config.options.special_tokens,
    )


def _with_pieces(batch: Batch, chats: "EncodedChats") -> tuple[Batch, "EncodedChats"]:
    """Repeat each record for every piece that it became, so that each piece has a ledger line."""
    pieces = np.bincount(chats.kept, minlength=len(batch))
    if pieces.max(initial=0) <= 1:
        return batch, chats
    repeats = np.maximum(pieces, 1)
    places = np.append(0, np.cumsum(repeats))
    batch = replace(
        batch,
        source=np.repeat(batch.source, repeats),
        line=np.repeat(batch.line, repeats),
        repaired=places[batch.repaired],
        is_filtered=None if batch.is_filtered is None else np.repeat(batch.is_filtered, repeats),
        split_values=batch.split_values and np.repeat(np.array(batch.split_values, object), repeats).tolist(),
        rejects=tuple(replace(reject, after=int(places[reject.after])) for reject in batch.rejects),
    )
    rejects = [(int(places[index]), reason) for index, reason in chats.rejects]
    return batch, replace(chats, kept=np.flatnonzero(np.repeat(pieces > 0, repeats)), rejects=rejects)


def _account_for(chats: "EncodedChats", batch: Batch, lines: Array, config: EncodeConfig) -> _Encoded:
    at, lengths = chats.kept, np.diff(chats.offsets)
    trained = np.zeros(len(at), np.int64)
    trained[lengths > 0] = (
        np.add.reduceat(chats.mask, chats.offsets[:-1][lengths > 0], dtype=np.int64) if len(chats.mask) else 0
    )
    lines["outcome"][at] = apply_filters(
        Candidates(
            chats.texts, lengths, trained, chats.is_flagged, _find_benchmarks(chats.texts, lines, at, config)
        ),
        config.options,
    )
    lines["outcome"][[index for index, _ in chats.rejects]] = REJECTED
    lines["tokens"][at] = lengths
    lines["untrained_tokens"][at] = lengths - trained
    lines["further_pieces"][at] = chats.is_further_piece
    lines["conversations"][at] = chats.is_conversation & ~chats.is_further_piece
    _count_unspellable(lines, at, chats.texts, chats.ids, chats.offsets, config)
    for name, counts in chats.counts.items():
        lines[name][at] = np.minimum(counts, np.iinfo(LEDGER[name]).max)
    lines["checked_documents"][at[chats.checked]] = 1
    lines["reference_documents"][at[chats.routed]] = 1
    refused = [Reject(int(batch.source[i]), int(batch.line[i]), reason, i) for i, reason in chats.rejects]
    return at, chats.texts, chats.ids.astype(config.dtype, copy=False), chats.mask, refused


def _hash_texts(texts: Any, seed: int) -> Array:
    contents = texts.view(pa.large_binary()).to_pylist()
    digests = b"".join(map(functools.partial(xxhash.xxh3_128_digest, seed=seed % (1 << 64)), contents))
    return np.frombuffer(digests, "<u8").reshape(-1, 2)
