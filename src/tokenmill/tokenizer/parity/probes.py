"""Texts on which tokenizers are apt to differ. An engine must give the reference's ids for all of them."""

import functools
import itertools
import re
import unicodedata
from collections.abc import Iterator
from typing import Any

from tokenmill.tokenizer.types import TokenizerFile
from tokenmill.tokenizer.vocabulary import facts, token_bytes

_SENTENCES = (
    "Hello world",
    "It's what they'RE for; we'Ve said I'd go, O'Neil'll stay, and 'tis 'S done. Don’t.",
    "parseHTTPResponse XMLHttpRequest iPhone snake_case __init__ kebab-case McDONALD's",
    "def f(x):\r\n\tif x >= 10_000:\r\n\t\treturn {'a': [1.5e-3, 0xFF]}  # done\r\n\r\n",
    '<p class="a">one</p> <i>two</q> </p>\n/usr/lib//x.\n/y https://example.com/a?b=1&c=%20',
    "On 2031-04-05 at 06:07:08, 1,234,567.89 or 12345678901234567890 of ٣٤٥٦ ½ ² Ⅻ １２３４",
    "Café cafe\u0301 Å \u212b A\u030a ﬁn ǅ İstanbul ıſ x'ſ ΟΔΟΣ οδός Straße q\u0323\u0307 q\u0307\u0323",
    "Съешь ещё этих булок. שלום עולם. مَرْحَبًا بالعالم. नमस्ते दुनिया क़ क\u093c। สวัสดีน้ำ",
    "今天天气很好，我们去公园。カタカナとひらがなー、ｶﾞ漢字abc123。안녕하세요 \u1112\u1161\u11ab 하\u11ab",
    "👩\u200d👩\u200d👧 👍🏽 🇳🇴 ❤\ufe0f \ufeffmark \ufffd soft\u00adhyphen zero\u200bwidth \ue000",
    "a\u00a0b\u2003c\u3000\u3000d\u2028e\u0085f \u00a0 \u2009\n\u202f",
    "▁a a▁b ▁ ▁▁ b▁ Ġa Ċ ##ing <0x41> end</w> \0 \x1b[0m \x1c\x1f \x7f",
)
_KINDS = ("a", "B", "1", " ", "\n", "\r", "\t", ".", "'s", "/", "é", "中")
_RUNS = (" ", "\n", "\t", "\r\n", " \n", "a", "A", "7", "-", "=", ".", "ab", "中", "😀")
_RUN_LENGTHS = (4, 5, 8, 15, 16, 17, 31, 32, 33, 63, 64, 65, 129, 1025)
_VOCABULARY_PROBES = 2000
_ONE_KIND = re.compile(r" ?[^\W\d_]*")
_NORMALIZED_AWAY = str.maketrans("K;`", "\u212a\u037e\u1fef")


def plain_probes() -> Iterator[str]:
    """Yield texts that suit any tokenizer, with no added token in them."""
    yield ""
    yield from _SENTENCES
    yield " ".join(_SENTENCES)
    for length in (1, 2, 3):
        yield from map("".join, itertools.product(_KINDS, repeat=length))
    for unit, length in itertools.product(_RUNS, _RUN_LENGTHS):
        yield unit * length
        yield f"so{unit * length}far"
    visible = [chr(code) for code in range(0x20, 0x7F)]
    for first in visible:
        yield "".join(first + second for second in visible)


def _added_token_probes(added: list[dict[str, Any]]) -> Iterator[str]:
    kinds = {}
    starting_with: dict[str, dict[bool, str]] = {}
    for token in added:
        text = token["content"]
        kinds[tuple(value for value in token.values() if isinstance(value, bool))] = text
        for cut in range(1, len(text)):
            starting_with.setdefault(text[:cut], {})[token["normalized"]] = text
    for token in added:
        text = token["content"]
        yield f"{text} a{text}b {text}"
        if token["normalized"]:  # such a token also matches what the normaliser turns into it
            forms = (unicodedata.normalize("NFD", text), text.upper(), text.translate(_NORMALIZED_AWAY))
            yield " ".join(forms) + f" {text}\u0338 {text}\u0301"
        for cut in range(1, len(text)):  # one token's end is another's start
            yield from (text[:cut] + other for other in starting_with.get(text[cut:], {}).values())
    beside = ("", " ", "  ", "\n", "\t\r\n", "\u00a0", "\u3000", "\u2028", "x", "1", "_", ".", "\u0338")
    for text in kinds.values():
        yield from (f"{left}{text}{right}" for left, right in itertools.product(beside, repeat=2))
        for other, between in itertools.product(kinds.values(), beside):
            yield f"so{between}{text}{between}{other}{between}far {text[:-1]}"


def _vocabulary_probes(tokens: list[bytes]) -> Iterator[str]:
    words = [token.decode(errors="ignore") for token in tokens]
    sample = words[:: 1 + len(words) // _VOCABULARY_PROBES]
    yield from sample
    yield from ("".join(sample[start : start + 8]) for start in range(0, len(sample), 8))
    # Only a token that mixes kinds of character can show that an engine cuts words in other places.
    mixed = list(itertools.filterfalse(_ONE_KIND.fullmatch, words))
    yield from (" ".join(mixed[start : start + 8]) for start in range(0, len(mixed), 8))


def all_probes(file: TokenizerFile) -> list[str]:
    return [
        *plain_probes(),
        *_added_token_probes(facts(file).added_tokens),
        *_vocabulary_probes(token_bytes(file)),
    ]


@functools.cache
def _compositions() -> dict[str, str]:
    """List what normalisation may join, by the character that results and by the highest part."""
    found: dict[str, str] = {}
    for character in map(chr, range(0xC0, 0x20000)):
        if unicodedata.decomposition(character)[:1] not in ("", "<"):
            parts = unicodedata.normalize("NFD", character)
            for key in (character, max(parts)):
                found[key] = f"{found.get(key, '')} {parts}"
    return found


def character_probe(c: str) -> str:
    """Return a text whose ids show how an engine classes and normalises the character `c`."""
    if unicodedata.category(c) == "Lo":  # most of Unicode: letters with no case, which never reorder
        text = f"{c}'s {c}{c}123"
    else:
        # U+0345 and U+0334 have the highest and the lowest combining class: any mark swaps with one of them.
        text = f"{c}a{c}b {c}{c}'s 1{c}123.{c}.the\n{c}  {c}\nAb{c}De x'{c}e\u0345{c}\u0334 e{c}\u0301 \n {c}"
    return _compositions().get(c, "") + text
