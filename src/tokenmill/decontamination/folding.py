"""Text as bare letters and digits, in which case, accents, punctuation and spacing make no difference.

A letter becomes one byte and a Han character two. Letters of different scripts may share a byte, which does
no harm over the length of a match.
"""

import unicodedata

import numpy as np
from numpy.typing import NDArray

from tokenmill.tokenizer.texts import code_points

# A break follows each word, and its byte is that word's weight. Scripts without spaces get one after each
# letter, so that about as much text makes a word in any script.
WORD = 12
_HAN, _KANA, _SOUTHEAST_ASIAN = 6, 4, 3
BREAKS = bytes([WORD, _HAN, _KANA, _SOUTHEAST_ASIAN])
NOTHING = b"\x7f"
_LOWER = 0x20  # the bit that makes an ASCII letter small. Every folded letter and digit has it

_UNSPACED = {"CJK": _HAN, "HIRAGANA": _KANA, "KATAKANA": _KANA}
_UNSPACED |= dict.fromkeys(["THAI", "LAO", "KHMER", "MYANMAR"], _SOUTHEAST_ASIAN)
_PIECE_BYTES = 1 << 17  # small enough for the processor's cache
_APOSTROPHES = "'’ʼ"


def _fold_part(character: str) -> bytes:
    code, kind = ord(character), unicodedata.category(character)
    if (
        character in _APOSTROPHES
        or kind == "Cf"
        or unicodedata.combining(character)
        or 0xFE00 <= code < 0xFE10
    ):
        return b""
    if kind[0] not in "LNM":
        return bytes([WORD])
    if code < 0x80:
        return character.encode()
    weight = _UNSPACED.get(unicodedata.name(character, "?").split()[0])
    places = [code >> 6, code] if weight == _HAN else [code]
    return bytes(
        [*(0x80 | _LOWER | place & 0x1F | (place & 0x20) << 1 for place in places), *filter(None, [weight])]
    )


def fold_character(character: str) -> bytes:
    """Return what a character becomes, in exactly as many bytes as it had."""
    size = len(character.encode(errors="surrogatepass"))
    parts = unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", character).casefold())
    parts = parts.replace("\N{LATIN SMALL LETTER DOTLESS I}", "i")  # its capital is a plain I
    return b"".join(map(_fold_part, parts))[:size].ljust(size, NOTHING)


# For `bytes.translate`, once `fold_wide` has been at work.
ASCII_FOLDS = bytes(
    byte if byte >= 0x7F or byte in BREAKS else fold_character(chr(byte))[0] for byte in range(256)
)
_folds = np.zeros(0x200000, "<u4")  # by code point, filled as characters are met


def fold_wide(data: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Fold the characters of UTF-8 that are not ASCII, each in its place."""
    starts = np.flatnonzero(data >= 0xC0)
    if not len(starts):
        return data
    codes = code_points(data, starts)
    for code in np.unique(codes[_folds[codes] == 0]).tolist():
        _folds[code] = int.from_bytes(fold_character(chr(min(code, 0x10FFFF))), "little")
    folded, folds = np.append(data, np.zeros(3, np.uint8)), _folds[codes]
    for place in range(4):
        folded[starts + place] = folds & 0xFF
        folds >>= 8
        starts, folds = starts[folds != 0], folds[folds != 0]
    return folded[:-3]


def letters_of(data: NDArray[np.uint8], offsets: NDArray[np.int64]) -> tuple[bytes, NDArray[np.int64]]:
    """Return the letters of UTF-8, and where `offsets` lie among them.

    It equals `fold_wide` and `ASCII_FOLDS` less the breaks, but holds the GIL for far less time.
    """
    folded, parts, moved, count = fold_wide(data), [], np.zeros_like(offsets), 0
    for start in range(0, len(folded), _PIECE_BYTES):
        piece = folded[start : start + _PIECE_BYTES]
        lowered = piece | _LOWER
        kept = np.flatnonzero((lowered - ord("a") < 26) | (piece - ord("0") < 10) | (piece >= 0x80))
        parts.append(lowered.take(kept, mode="clip").data)
        within = slice(*np.searchsorted(offsets, [start, start + len(piece)], side="right"))
        moved[within] = count + np.searchsorted(kept, offsets[within] - start)
        count += len(kept)
    return b"".join(parts), moved
