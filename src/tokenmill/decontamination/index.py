"""An index of benchmark items, and the scan of documents against it.

Every window of 24 letters of every item is indexed, so a document need be probed only at every eighth letter.
Each hit is then extended letter by letter, and judged by the words of the item that it covers.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np

from tokenmill.dataset.columns import Array, Ints
from tokenmill.decontamination import folding
from tokenmill.decontamination.folding import WORD
from tokenmill.tokenizer.texts import Texts

ENOUGH_WORDS, FEWEST_WORDS = 13, 8
_SHARED_ANYWHERE_FROM = 50  # among all benchmarks together
_STRIDE, _WINDOW = 8, 24
_FEWEST_LETTERS = _WINDOW + _STRIDE - 1  # so many are sure to hold a window that is probed
_PLACE_BITS = 28
_PLACE_MASK = (1 << _PLACE_BITS) - 1
MOST_LETTERS = (1 << _PLACE_BITS) - 2 * _STRIDE
_SCAN_BYTES = 1 << 20
_MIX = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0xD6E8FEB86659FD93], np.uint64)
_TWO_BITS = np.array([1 << low | 1 << high for high in range(64) for low in range(64)], np.uint64)
# Each kind of text has a byte of its own between its parts, so that no match runs on across one.
_ITEM_END, _DOCUMENT_END = b"\1", b"\0"

# The item, and the stretch of its letters that a document holds. No match has `stop` 0.
MATCH = np.dtype([("item", "<u4"), ("start", "<u4"), ("stop", "<u4")])


def shared_from(items: int) -> int:
    """Return how often wording must occur in a benchmark of this size to be nobody's own.

    A few items can share an instruction, but a large benchmark may ask one question in several variants.
    """
    return min(max(items, 3), max(items // 20, 5), 11)


def _eights(letters: bytes) -> Array:
    """Return the 8 bytes from each place on, as numbers."""
    return np.ndarray(len(letters) - 7, "<u8", letters, strides=(1,))


def _hashes(eights: Array) -> Array:
    """Hash each window, from the numbers at every eighth place."""
    hashes: Array = eights[:-2] * _MIX[0]
    hashes += eights[1:-1] * _MIX[1]
    hashes += eights[2:] * _MIX[2]
    return hashes


def _sieve_places(hashes: Array, size: int) -> tuple[Ints, Array]:
    """Return each hash's word in the sieve, and its two bits there."""
    words = (hashes >> (64 - (size - 1).bit_length())).view(np.int64)
    return words, _TWO_BITS.take((hashes >> _PLACE_BITS & len(_TWO_BITS) - 1).view(np.int64))


def _sieve(windows: Array) -> Array:
    sieve = np.zeros(1 << max(len(windows).bit_length() - 2, 1), np.uint64)
    for first in range(0, len(windows), _SCAN_BYTES // _STRIDE):
        np.bitwise_or.at(sieve, *_sieve_places(windows[first : first + _SCAN_BYTES // _STRIDE], len(sieve)))
    return sieve


@dataclass(frozen=True)
class ItemIndex:
    letters: bytes  # of all items
    item_starts: Ints  # in `letters`, and one more
    windows: Array  # sorted: the high bits of each one's hash, then its place
    sieve: Array  # a Bloom filter of them, which turns nearly every probe away
    word_starts: Ints
    word_stops: Ints
    weight_before: Ints  # of the words before each that are their item's own
    needed: Ints  # by item: the weight that a match must have. 0: it must be the whole item
    is_indexed: Array

    def find(self, texts: Texts) -> Array:
        """Return each document's longest match."""
        matches = np.zeros(len(texts), MATCH)
        edges = np.searchsorted(texts.offsets, np.arange(0, len(texts.data), _SCAN_BYTES))
        for first, stop in pairwise(np.unique(np.append(edges, len(texts))).tolist()):
            letters, starts = _letters_of(texts, first, stop)
            for places, found in self._matches(letters):
                documents = first + np.searchsorted(starts, places, side="right") - 1
                # Sorted so that the longest is written last, and the choice depends on the document alone.
                documents, found = np.append(documents, documents), np.append(found, matches[documents])
                order = np.lexsort((found["start"], ~found["item"], found["stop"] - found["start"]))
                matches[documents[order]] = found[order]
        return matches

    def _hits(self, letters: bytes) -> Iterator[tuple[Ints, Ints]]:
        """Yield the places in `letters` and in the items whose windows hash alike."""
        eights = np.frombuffer(letters, "<u8")
        for first in range(0, len(eights) - 2, _SCAN_BYTES // _STRIDE):
            hashes = _hashes(eights[first : first + _SCAN_BYTES // _STRIDE + 2])
            words, bits = _sieve_places(hashes, len(self.sieve))
            passed = np.flatnonzero(self.sieve.take(words) & bits == bits)
            passed = passed[np.argsort(hashes[passed])]  # a search is quicker near the one before it
            keys = hashes[passed] >> _PLACE_BITS
            lows = np.searchsorted(self.windows, keys << _PLACE_BITS)
            counts = np.searchsorted(self.windows, keys << _PLACE_BITS | _PLACE_MASK) - lows
            rows = np.repeat(np.arange(len(keys)), counts)
            if len(rows):
                slots = np.arange(len(rows)) + (lows + counts - np.cumsum(counts))[rows]
                places = self.windows[slots] & _PLACE_MASK
                yield (first + passed[rows]) * _STRIDE, places.astype(np.int64)

    def _matches(self, letters: bytes) -> Iterator[tuple[Ints, Array]]:
        for here, there in self._hits(letters) if len(self.windows) else ():
            # A hit that continues the one before it would be extended to the same match.
            pairs = here << _PLACE_BITS | there
            is_new = ~np.isin(pairs - (_STRIDE << _PLACE_BITS | _STRIDE), pairs)
            here, there = here[is_new], there[is_new]
            starts = there - _agreement(letters, here, self.letters, there, -1)
            stops = there + _agreement(letters, here, self.letters, there, 1)
            is_long = stops - starts >= _FEWEST_LETTERS
            here, there, starts, stops = (places[is_long] for places in (here, there, starts, stops))
            items = np.searchsorted(self.item_starts, there, side="right") - 1
            first, last = (
                np.searchsorted(self.word_starts, starts),
                np.searchsorted(self.word_stops, stops, "right"),
            )
            weights = self.weight_before[last] - self.weight_before[first]
            is_whole = stops - starts == self.item_starts[items + 1] - self.item_starts[items] - 1
            is_enough = np.where(self.needed[items], weights >= self.needed[items], is_whole)
            chosen = np.flatnonzero(is_enough)
            found, base = np.zeros(len(chosen), MATCH), self.item_starts[items[chosen]]
            found["item"], found["start"], found["stop"] = (
                items[chosen],
                starts[chosen] - base,
                stops[chosen] - base,
            )
            yield here[chosen], found


def _letters_of(texts: Texts, first: int, stop: int) -> tuple[bytes, Ints]:
    """Return the letters of some documents, each from a multiple of 8 on, and where those are."""
    offsets = texts.offsets[first : stop + 1]
    letters, moved = folding.letters_of(texts.data[offsets[0] : offsets[-1]], offsets - offsets[0])
    parts = [_DOCUMENT_END * _STRIDE]
    for start, end in pairwise(moved.tolist()):
        parts.append(letters[start:end] + _DOCUMENT_END * (_STRIDE - (end - start) % _STRIDE))
    return b"".join([*parts, _DOCUMENT_END * _WINDOW]), np.cumsum(list(map(len, parts)))


def _agreement(ours: bytes, here: Ints, theirs: bytes, there: Ints, direction: int) -> Ints:
    """Count the letters that are the same from each pair of places on, or before it."""
    counts = np.zeros(len(here), np.int64)
    bytewise = np.frombuffer(ours, np.uint8), np.frombuffer(theirs, np.uint8)
    for step, (left, right) in ((_STRIDE, (_eights(ours), _eights(theirs))), (1, bytewise)):
        going = np.arange(len(here))
        while len(going):
            shift = counts[going] if direction > 0 else -counts[going] - step
            going = going[left[here[going] + shift] == right[there[going] + shift]]
            counts[going] += step
    return counts


def fold_items(texts: Sequence[str]) -> list[bytes]:
    """Return each item's letters, with the breaks between its words."""
    encoded = Texts.from_strings(texts)
    folded = folding.fold_wide(encoded.data).tobytes().translate(folding.ASCII_FOLDS)
    return [
        folded[start:end].replace(folding.NOTHING, b"") for start, end in pairwise(encoded.offsets.tolist())
    ]


def words_at(text: str, start: int, stop: int) -> str:
    """Return the part of an item's text that became these letters."""
    counts = (
        len(folding.fold_character(character).translate(None, folding.BREAKS + folding.NOTHING))
        for character in text
    )
    first, last = np.searchsorted(list(accumulate(counts)), [start + 1, stop]).tolist()
    return text[first : last + 1]


def _words(items: Sequence[bytes]) -> tuple[bytes, Ints, Ints, Ints]:
    """Return all the letters, and each word's start, stop and weight."""
    margin, end = _ITEM_END * _STRIDE, bytes([WORD]) + _ITEM_END
    joined = margin + b"".join(item + end for item in items) + margin + _ITEM_END * _WINDOW
    spaced = np.frombuffer(joined, np.uint8)
    edges = np.flatnonzero(np.diff(spaced > WORD)) + 1
    starts, stops = edges[::2], edges[1::2]
    lengths = stops - starts
    ends_before = np.searchsorted(np.flatnonzero(spaced == _ITEM_END[0]), starts)
    new_stops = np.cumsum(lengths) + ends_before
    return (
        joined.translate(None, folding.BREAKS),
        new_stops - lengths,
        new_stops,
        spaced[stops].astype(np.int64),
    )


def _frequent_places(windows: Array, count: int) -> Array:
    """Return the places of the sorted windows that occur at least so often."""
    firsts = np.flatnonzero(windows[: 1 - count] ^ windows[count - 1 :] <= _PLACE_MASK)
    is_frequent = np.zeros(len(windows), bool)
    for shift in range(count):
        is_frequent[firsts + shift] = True
    return windows[is_frequent] & _PLACE_MASK


def _windows(letters: bytes, item_starts: Ints, sizes: Sequence[int]) -> tuple[Array, Array]:
    """Return the windows that are an item's own, sorted, and at which places a shared one starts."""
    eights = _eights(letters)
    keys = np.empty(len(eights) - 2 * _STRIDE, np.uint64)
    for first in range(_STRIDE):
        keys[first::_STRIDE] = _hashes(eights[first::_STRIDE]) >> _PLACE_BITS << _PLACE_BITS
    keys |= np.arange(len(keys), dtype=np.uint32)
    is_inside = np.ones(len(keys), bool)
    is_inside[:_STRIDE] = is_inside[item_starts[-1] :] = False
    is_inside[np.maximum(item_starts[1:, None] - 1 - np.arange(_WINDOW), 0)] = False
    keys, starts_shared, first = keys[is_inside], np.zeros(len(letters), bool), 0
    # Each benchmark is judged alone, so that another's variants of its questions do not cancel them.
    for size, (start, stop) in zip(sizes, pairwise(item_starts[np.cumsum([0, *sizes])]), strict=True):
        own = keys[first : first + np.count_nonzero(is_inside[start:stop])]
        own.sort()
        starts_shared[_frequent_places(own, shared_from(size))] = True
        first += len(own)
    if len(sizes) > 1:
        keys.sort()
        starts_shared[_frequent_places(keys, _SHARED_ANYWHERE_FROM)] = True
    is_own = np.empty(len(keys), bool)
    for first in range(0, len(keys), _SCAN_BYTES):
        part = slice(first, first + _SCAN_BYTES)
        is_own[part] = ~starts_shared[keys[part] & _PLACE_MASK]
    return keys[is_own], starts_shared


def index_items(items: Sequence[bytes], is_question: Array, sizes: Sequence[int]) -> ItemIndex:
    """Index the folded items of benchmarks of these `sizes`, one benchmark after another.

    A question may be short, and anything else must give `ENOUGH_WORDS`.
    """
    letters, word_starts, word_stops, weights = _words(items)
    item_starts = (
        np.flatnonzero(np.frombuffer(letters, np.uint8) == _ITEM_END[0])[_STRIDE - 1 :][: len(items) + 1] + 1
    )
    windows, starts_shared = _windows(letters, item_starts, sizes)
    shared_before = np.append(np.int32(0), np.cumsum(starts_shared, dtype=np.int32))
    # A word is shared if shared windows cover both its ends.
    is_covered = np.append(shared_before[1:_WINDOW] > 0, shared_before[_WINDOW:] > shared_before[:-_WINDOW])
    first_is, last_is = is_covered[word_starts], is_covered[word_stops - 1]
    weight_before = np.append(0, np.cumsum(weights * ~(first_is & last_is)))
    first_words = np.searchsorted(word_starts, item_starts)
    own, total = np.diff(weight_before[first_words]), np.diff(np.append(0, np.cumsum(weights))[first_words])
    own_windows = np.diff(item_starts) - _WINDOW - np.diff(shared_before[item_starts])
    is_long = np.where(is_question, total >= FEWEST_WORDS * WORD, own >= ENOUGH_WORDS * WORD)
    is_indexed = is_long & (own_windows >= _STRIDE)
    needed = np.where(own >= FEWEST_WORDS * WORD, np.minimum(own, ENOUGH_WORDS * WORD), 0)

    needed[~is_indexed] = np.iinfo(np.int64).max
    return ItemIndex(
        letters,
        item_starts,
        windows,
        _sieve(windows),
        word_starts,
        word_stops,
        weight_before,
        needed,
        is_indexed,
    )
