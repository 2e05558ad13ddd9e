"""SmolLM's and StarCoder's kind of tokenizer, spelled so that gigatoken takes it.

They cut around every numeral before GPT-2's pattern applies, which gigatoken does not implement. But where no
merge touches an ASCII digit, GPT-2's pattern alone gives the same ids, except that it takes the last of
several spaces away from the others. So the text is cut in just those places, and around all other numerals.
"""

import functools
import unicodedata
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.tokenizer.texts import Texts, code_points
from tokenmill.tokenizer.types import Indices

_SCAN_BYTES = 1 << 19
_LAST_NUMERAL = 0x20000


def without_digits(settings: dict[str, Any]) -> dict[str, Any] | None:
    """Return GPT-2's pre-tokenizer, if this one is that with a cut around each digit before it."""
    match settings.get("normalizer"), settings.get("pre_tokenizer"):
        case None, {
            "pretokenizers": [
                {"type": "Digits", "individual_digits": True},
                {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True} as byte_level,
            ]
        }:
            return dict(byte_level)
    return None


@functools.cache
def _numerals() -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
    """Return whether each code point is a numeral, and whether one may start with each two bytes."""
    codes = [code for code in range(0x80, _LAST_NUMERAL) if unicodedata.category(chr(code))[0] == "N"]
    is_numeral, may_start = np.zeros(0x110000, bool), np.zeros(1 << 16, bool)
    is_numeral[codes] = True
    may_start[[int.from_bytes(chr(code).encode()[:2]) for code in codes]] = True
    return is_numeral, may_start


def cuts(data: NDArray[np.uint8]) -> Indices:
    """Return places to cut at, in no order. The reference cuts at each of them too."""
    is_numeral, may_start = _numerals()
    found = [np.empty(0, np.int64)]
    for first in range(0, len(data), _SCAN_BYTES):
        start = max(first - 2, 0)
        piece = data[start : first + _SCAN_BYTES]
        may_be_space = piece.view(np.int8) <= ord(" ")  # as is every byte of a longer character
        found.append(
            np.flatnonzero((piece[2:] - ord("0") < 10) & may_be_space[1:-1] & may_be_space[:-2]) + start + 2
        )
        leads = np.flatnonzero(piece >= 0xC2) + start
        leads = leads[may_start[data[leads].astype(np.uint16) << 8 | data.take(leads + 1, mode="clip")]]
        leads = leads[is_numeral[code_points(data, leads)]]
        found += [leads, leads + 2 + (data[leads] >= 0xE0) + (data[leads] >= 0xF0)]
    return np.concatenate(found)


def in_pieces(texts: Texts) -> tuple[Texts, Indices]:
    """Return the same bytes as more documents, and the number of each original's first piece."""
    offsets = np.sort(np.concatenate([texts.offsets, cuts(texts.data)]))
    return Texts(texts.data, offsets), np.searchsorted(offsets, texts.offsets)
