"""A batch of records to ids and a loss mask."""

from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tokenmill.chat.offsets import ReferenceIds, has_injection, locate
from tokenmill.chat.records import parse_record
from tokenmill.chat.render import Rendered
from tokenmill.chat.renderers import ChatOptions, Renderers
from tokenmill.chat.spans import Int64s, TokenLengths, fill_mask, place_spans
from tokenmill.sources.batch import join_texts
from tokenmill.sources.shapes import BadRecord
from tokenmill.tokenizer import Encoder, Tokenizer, token_bytes
from tokenmill.tokenizer.cache import per_process
from tokenmill.tokenizer.texts import replace_rows


@dataclass(frozen=True, kw_only=True)
class EncodedChats:
    """A document for each record that was not rejected. An empty plain one has no tokens at all."""

    ids: NDArray[np.uint32]  # with BOS and separators in place
    offsets: Int64s
    mask: NDArray[np.uint8]  # 1 = train
    kept: Int64s  # each document's index in the records
    is_conversation: NDArray[np.bool_]
    texts: pa.LargeStringArray  # as rendered
    rejects: list[tuple[int, str]]  # a record's index, and why
    reasoning_dropped: Int64s  # for each document: messages whose reasoning the template left out
    messages_dropped: Int64s  # likewise, whose text or tool calls it left out
    checked: Int64s  # documents that were compared with the reference
    routed: Int64s  # documents that the reference encoded


@dataclass(frozen=True)
class _Document:
    record: int
    is_conversation: bool
    rendered: Rendered


def encode_records(
    records: list[Any],
    tokenizer: Tokenizer,
    encoder: Encoder,
    options: ChatOptions,
    *,
    eod: int | None,
    bos: int | None,
    special_tokens: str = "parse",
) -> EncodedChats:
    """Render and tokenize records.

    `encoder` must parse control tokens. `special_tokens` governs the plain documents among the records.
    """
    renderers = Renderers(tokenizer, options)
    control = renderers.default.control
    documents, rejects = _render_all(records, renderers, special_tokens)
    rendered = [document.rendered for document in documents]
    texts = join_texts([item.text.encode() for item in rendered])
    encoded = encoder.encode(texts)

    span_counts = np.array([len(item.spans) for item in rendered], np.int64)
    owners = np.repeat(np.arange(len(rendered)), span_counts)
    spans = np.fromiter(chain.from_iterable(chain.from_iterable(item.spans for item in rendered)), np.int64)
    ranges, moved = place_spans(
        texts, encoded.ids, encoded.offsets, owners, spans.reshape(-1, 2), _vocabulary(tokenizer)
    )

    doubtful = {index for index in moved.tolist() if documents[index].is_conversation}
    doubtful.update(index for index, item in enumerate(rendered) if has_injection(item, control))
    located: dict[int, ReferenceIds] = {}
    usable = np.ones(len(documents), bool)
    first_spans = np.cumsum(span_counts) - span_counts
    for index in sorted(doubtful):
        try:
            located[index] = locate(rendered[index], tokenizer, control)
        except BadRecord as error:
            rejects.append((documents[index].record, f"{error}."))
            usable[index] = False
            located[index] = ReferenceIds([], [(0, 0)] * span_counts[index])
        ranges[first_spans[index] :][: span_counts[index]] = np.reshape(located[index].ranges, (-1, 2))
    ids, offsets = encoded.ids, encoded.offsets
    if located:
        rows = {index: np.array(item.ids, np.uint32) for index, item in located.items()}
        ids, offsets = replace_rows(ids, offsets, rows)

    whole = np.array([not item.is_conversation or options.train_on == "all" for item in documents], bool)
    ends_open = np.array([item.trains_separator for item in rendered], bool)
    ids, offsets, mask = _frame(ids, offsets, owners, ranges, whole, ends_open, eod, bos)

    def of_usable(values: Any) -> Int64s:
        return np.array(values, np.int64)[usable]

    def renumbered(indices: Any) -> Int64s:
        return np.flatnonzero(np.isin(np.flatnonzero(usable), indices))

    return EncodedChats(
        ids=ids,
        offsets=offsets[np.append(usable, True)],
        mask=mask,
        kept=of_usable([item.record for item in documents]),
        is_conversation=of_usable([item.is_conversation for item in documents]).astype(bool),
        texts=texts if usable.all() else texts.filter(usable),
        rejects=sorted(rejects),
        reasoning_dropped=of_usable([item.reasoning_dropped for item in rendered]),
        messages_dropped=of_usable([item.messages_dropped for item in rendered]),
        checked=renumbered(encoded.checked),
        routed=renumbered([*encoded.routed, *located]),
    )


def _render_all(
    records: list[Any], renderers: Renderers, special_tokens: str
) -> tuple[list[_Document], list[tuple[int, str]]]:
    documents, rejects = [], []
    for index, record in enumerate(records):
        try:
            parsed = parse_record(record)
            if isinstance(parsed, str):
                own = parsed if special_tokens == "parse" else ""
                rendered = Rendered(parsed, own, [(0, len(parsed))], trains_separator=True)
            else:
                variables = record.get("chat_template_kwargs") if isinstance(record, dict) else None
                rendered = renderers.choose(parsed.tools is not None, variables).render(parsed)
            if not rendered.text.isascii():
                rendered.text.encode()
            documents.append(_Document(index, not isinstance(parsed, str), rendered))
        except BadRecord as error:
            rejects.append((index, f"{error}."))
        except RecursionError:
            rejects.append((index, "it is nested too deeply. Flatten it."))
        except UnicodeEncodeError:  # only JSON text within a record can still hide one
            rejects.append((index, "it holds half of a surrogate pair. Remove that."))
    return documents, rejects


@per_process
def _vocabulary(tokenizer: Tokenizer) -> TokenLengths:
    return TokenLengths.of(token_bytes(tokenizer))


def _frame(
    ids: NDArray[np.uint32],
    offsets: Int64s,
    owners: Int64s,
    ranges: Int64s,
    whole: NDArray[np.bool_],
    ends_open: NDArray[np.bool_],
    eod: int | None,
    bos: int | None,
) -> tuple[NDArray[np.uint32], Int64s, NDArray[np.uint8]]:
    """Add the BOS and the separator where they are missing, and turn the ranges into a mask.

    A `whole` document has one range, which is stretched over all of it.
    """
    lengths = np.diff(offsets)
    filled = np.flatnonzero(lengths)
    needs = np.zeros((len(lengths), 2), bool)
    if bos is not None:
        needs[filled, 0] = ids[offsets[filled]] != bos
    if eod is not None:
        needs[filled, 1] = ids[offsets[filled + 1] - 1] != eod
    places = np.column_stack([offsets[:-1], offsets[1:]])[needs]
    ids = np.insert(ids, places, np.broadcast_to([bos or 0, eod or 0], needs.shape)[needs])
    offsets = np.append(0, np.cumsum(lengths + needs.sum(axis=1)))

    ranges = ranges + (offsets[:-1] + needs[:, 0])[owners, None]
    ranges[whole[owners], 0] = offsets[owners[whole[owners]]]
    to_the_end = ends_open[owners] & (np.diff(owners, append=-1) != 0)
    ranges[to_the_end, 1] = offsets[owners[to_the_end] + 1]
    return ids, offsets, fill_mask(len(ids), ranges)
