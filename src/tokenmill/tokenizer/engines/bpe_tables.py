"""From a SentencePiece-style tokenizer.json to the tables that bpe.h describes.

Whatever bpe.c does not implement exactly is declined.
"""

import itertools
from typing import Any, NamedTuple

import numpy as np
import orjson
import tokenizers
from numpy.typing import ArrayLike, NDArray

from tokenmill.tokenizer import cache
from tokenmill.tokenizer.definition import read_parts, steps
from tokenmill.tokenizer.types import EngineUnusable, TokenizerFile
from tokenmill.tokenizer.vocabulary import SPACE_MARK, facts

# As in bpe.h.
LAYOUT = 1
_FIELD_BITS = 21
_NONE = (1 << _FIELD_BITS) - 1
_MOST_PROBES = 256
_GOLDEN = 0x9E3779B97F4A7C15
_NEVER, _ALWAYS, _IF_MISSING, _FIRST_IF_MISSING = range(4)
_STRIPS_LEFT, _STRIPS_RIGHT, _STAYS_TEXT = (flag << _FIELD_BITS for flag in (1, 2, 4))
RULES = np.dtype(
    [
        ("prefix", "u4"),
        ("added_in_pieces", "u4"),
        ("byte_ids", "u4", 256),
        ("ascii_ids", "u4", 128),
        ("starts_added", "u1", 256),
        ("cuts", "u1", (256, 256)),
    ]
)

_MARK = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}
_PREPEND = {"type": "Prepend", "prepend": SPACE_MARK}
_SCHEMES = {"never": _NEVER, "always": _IF_MISSING, "first": _FIRST_IF_MISSING}


class BpeTables(NamedTuple):
    rules: NDArray[Any]
    characters: NDArray[Any]
    ranks: NDArray[Any]
    trie: NDArray[Any]
    merged: NDArray[Any]
    added: NDArray[Any]


def load_tables(file: TokenizerFile, special_tokens: str) -> BpeTables:
    name = cache.entry_name("bpe", file.content_hash, special_tokens, LAYOUT, tokenizers.__version__)
    words = np.frombuffer(cache.remember(name, lambda: _pack(_make(file, special_tokens))), np.uint64)
    words = words.copy()  # NumPy asks for huge pages, and look-ups land anywhere
    count = len(BpeTables._fields)
    sizes, rest = words[:count].astype(np.int64), words[count:].view(np.uint8)
    starts = np.cumsum(np.append(0, -(-sizes // 8) * 8))
    return BpeTables(*(rest[start : start + size] for start, size in zip(starts, sizes, strict=False)))


def _pack(tables: BpeTables) -> bytes:
    """Return the tables' sizes, and then each, padded to whole words."""
    sizes = np.array([table.nbytes for table in tables], np.uint64)
    return b"".join(part.tobytes() + bytes(-part.nbytes % 8) for part in (sizes, *tables))


def _require(is_met: object, otherwise: str) -> None:
    if not is_met:
        raise EngineUnusable(f"it does not implement {otherwise}")


def _spacing(settings: dict[str, Any]) -> tuple[int, bool]:
    """Return when a stretch of text gets a leading mark, and whether every mark starts a word."""
    normalizers, cutters = (
        [step for step in steps(settings.get(part)) if step["type"] != "Sequence"]
        for part in ("normalizer", "pre_tokenizer")
    )
    if [step["type"] for step in cutters] == ["Metaspace"] and not normalizers:
        # The library's own reading, since older files spell these settings in other ways.
        bare = {"model": {"type": "BPE", "vocab": {}, "merges": []}, "pre_tokenizer": cutters[0]}
        metaspace = tokenizers.Tokenizer.from_buffer(orjson.dumps(bare)).pre_tokenizer
        _require(metaspace.replacement == SPACE_MARK, "this mark for a space")
        return _SCHEMES[metaspace.prepend_scheme], metaspace.split
    _require(normalizers in ([_MARK], [_PREPEND, _MARK]), "this normalizer")
    # Gemma splits at spaces, when none is left.
    is_idle = all(
        step["type"] == "Split" and step["pattern"] == {"String": " "} and not step["invert"]
        for step in cutters
    )
    _require(is_idle, "this pre-tokenizer")
    return _ALWAYS if _PREPEND in normalizers else _NEVER, False


def _make(file: TokenizerFile, special_tokens: str) -> BpeTables:
    settings, stored = read_parts(file)
    prefix, marks_start_words = _spacing(settings)
    added = facts(file).added_tokens
    for flag in ("single_word", "normalized"):
        _require(not any(token[flag] for token in added), f"added tokens that are {flag}")
    strips = any(token["lstrip"] or token["rstrip"] for token in added)
    # The reference would match such a token within the white space that another has swallowed.
    is_blank = any(token["content"][0].isspace() for token in added)
    _require(
        not (strips and is_blank), "added tokens that strip white space beside others that start with it"
    )

    model = orjson.loads(stored)
    for option in ("continuing_subword_prefix", "end_of_word_suffix", "ignore_merges"):
        _require(not model.get(option), option)
    vocab, byte_pieces = model["vocab"], [f"<0x{byte:02X}>" for byte in range(256)]
    # Gemma 2 has no token for the byte of a tab, which is a token itself.
    is_spelled = [piece in vocab or chr(byte) in vocab for byte, piece in enumerate(byte_pieces[:0x80])]
    is_spelled += [piece in vocab for piece in byte_pieces[0x80:]]
    _require(model.get("byte_fallback") and all(is_spelled), "the unknown token")
    _require(SPACE_MARK in vocab, f"a vocabulary without {SPACE_MARK}")
    _require(len(set(vocab.values())) == len(vocab), "tokens that share an id")
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"]]
    _require(max(facts(file).vocab_size, len(merges)) < _NONE, "so large a vocabulary")
    _require(set(byte_pieces).isdisjoint(itertools.chain.from_iterable(merges)), "merges of bytes")
    _require(all(map(all, merges)), "merges of empty tokens")
    if marks_start_words:
        merges = [merge for merge in merges if not merge[1].startswith(SPACE_MARK)]
    ranks = {(vocab[left], vocab[right]): rank for rank, (left, right) in enumerate(merges)}

    rules = np.zeros((), RULES)
    rules["prefix"], rules["added_in_pieces"] = prefix, prefix == _NEVER and not strips
    rules["byte_ids"] = [vocab.get(piece, _NONE) for piece in byte_pieces]
    rules["ascii_ids"] = [vocab.get(chr(code).replace(" ", SPACE_MARK), _NONE) for code in range(0x80)]
    spellings = [token["content"].encode() for token in added]
    rules["starts_added"][[spelling[0] for spelling in spellings]] = 1
    rules["cuts"] = _cuts(merges, spellings if rules["added_in_pieces"] else [])
    characters = {(0, ord(piece)): id for piece, id in vocab.items() if len(piece) == 1}
    trie, by_node = _trie(added, special_tokens)
    merged = np.array([vocab[left + right] for left, right in merges], np.uint32)
    return BpeTables(rules, _map(characters), _map(ranks), _map(trie), merged, np.array(by_node, np.uint32))


def _cuts(merges: list[list[str]], added: list[bytes]) -> NDArray[np.bool_]:
    """Say between which two bytes of the raw text neither a merge nor one of `added` can join anything."""

    def spellings(character: str) -> tuple[bytes, ...]:
        return (character.encode(), b" ") if character == SPACE_MARK else (character.encode(),)

    joined = {pair for token in added for pair in itertools.pairwise(token)}
    for last, first in {(left[-1], right[0]) for left, right in merges}:
        joined.update((a[-1], b[0]) for a in spellings(last) for b in spellings(first))
    cuts = np.ones((256, 256), bool)
    cuts[:, 0x80:0xC0] = False  # within a character
    cuts[tuple(_pairs(list(joined)).T)] = False
    return cuts


def _trie(added: list[dict[str, Any]], special_tokens: str) -> tuple[dict[tuple[int, int], int], list[int]]:
    """Return each node's children by byte, and the token that ends at each node."""
    children: dict[tuple[int, int], int] = {}
    ending = {}
    for token in added:
        node = 0
        for byte in token["content"].encode():
            node = children.setdefault((node, byte), len(children) + 1)
        stays_text = token["special"] and special_tokens == "text"
        ending[node] = (
            token["id"]
            | _STRIPS_LEFT * token["lstrip"]
            | _STRIPS_RIGHT * token["rstrip"]
            | _STAYS_TEXT * stays_text
        )
    _require(len(children) < _NONE, "so many added tokens")
    return children, [ending.get(node, _NONE) for node in range(len(children) + 1)]


def _pairs(pairs: ArrayLike) -> NDArray[np.uint64]:
    return np.array(pairs, np.uint64).reshape(-1, 2)


def _map(items: dict[tuple[int, int], int]) -> NDArray[np.uint64]:
    """Lay out a map for `look_up`, at most half full. Each round places one of the keys that want a slot."""
    first, second = _pairs(list(items)).T
    keys = (first << _FIELD_BITS | second) + 1
    waiting = keys << _FIELD_BITS | np.array(list(items.values()), np.uint64)
    slots = np.zeros(1 << (2 * len(items)).bit_length(), np.uint64)
    places = keys * np.uint64(_GOLDEN) >> 40
    for _ in range(_MOST_PROBES):
        places %= len(slots)
        is_free = slots[places] == 0
        # Backwards, so that the earliest wins: it is the most frequent merge.
        slots[places[is_free][::-1]] = waiting[is_free][::-1]
        is_left = slots[places] != waiting
        waiting, places = waiting[is_left], places[is_left] + 1
    _require(not len(waiting), "a vocabulary whose hashes collide so often")
    return slots
