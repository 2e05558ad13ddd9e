"""`--split-by`: from a field's values to the names of splits."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import compress

import numpy as np
import xxhash

from tokenmill.dataset.columns import Array
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.pipeline.select.filters import FILTERED, REJECTED
from tokenmill.sources.keys import listed

MOST_VALUES = 256
_MOST_IN_A_UNIT = 4096
_LONGEST_NAME = 64
_SAFE = re.compile(r"[A-Za-z0-9_]([A-Za-z0-9_.-]*[A-Za-z0-9_])?")
# Names of the dataset's own files, and that of the split which --combined adds.
_RESERVED = frozenset({"combined", "readme", "tokenmill", "rejects", "contaminated"})


def too_many_values(field: str | None, values: Sequence[str]) -> TokenmillError:
    return TokenmillError(
        f"--split-by makes splits for at most {MOST_VALUES} values, and {field!r} has more: "
        f"{listed(values[:5])} and so on. Choose another field, or keep some values with --where."
    )


class ValueNumbers:
    """Numbers the values of a unit for its ledger, from 1 on."""

    def __init__(self, field: str | None) -> None:
        self._field = field
        self._numbers: dict[str | None, int] = {None: 0}
        self._with_splits: dict[str | None, None] = {}

    @property
    def in_order(self) -> list[str]:
        return list(filter(None, self._numbers))

    def number(self, lines: Array, values: list[str | None]) -> None:
        """Fill in the lines. `values` are those of all but the rejected ones."""
        if not values:
            return
        at = np.flatnonzero(lines["outcome"] != REJECTED)
        self._with_splits |= dict.fromkeys(compress(values, (lines["outcome"][at] != FILTERED).tolist()))
        if len(self._with_splits) > MOST_VALUES:
            raise too_many_values(self._field, list(filter(None, self._with_splits)))
        for value in dict.fromkeys(values):
            # Filtered records may have any number of values, and only their count depends on those.
            if value in self._with_splits or len(self._numbers) < _MOST_IN_A_UNIT:
                self._numbers.setdefault(value, len(self._numbers))
        lines["value"][at] = [self._numbers.get(value, 0) for value in values]


def plain_name(value: str, check: Callable[[str], None]) -> str:
    """Return the value itself if it can name a file in this format. Else a hash keeps its name apart."""
    if (
        _SAFE.fullmatch(value)
        and len(value) <= _LONGEST_NAME
        and value.lower().partition(".")[0] not in _RESERVED
    ):
        try:
            check(value)
        except UsageError:
            return hashed_name(value)
        return value
    return hashed_name(value)


def hashed_name(value: str) -> str:
    letters = unicodedata.normalize("NFKD", value).encode("ascii", "ignore").decode()
    slug = "_".join(re.findall("[A-Za-z0-9]+", letters))[:_LONGEST_NAME]
    return f"{slug or 'value'}_{xxhash.xxh3_64_hexdigest(value.encode())[:8]}"


def split_name(stem: str, base: str, bases: Sequence[str]) -> str:
    return f"{stem}_{base}" if len(bases) > 1 else stem


def stems(values: Sequence[str], bases: Sequence[str], check: Callable[[str], None]) -> dict[str, str]:
    """Return what each value is called in its splits' names, which must differ in more than case."""
    found = {value: plain_name(value, check) for value in values}
    for _ in values:
        names = [
            (value, split_name(stem, base, bases).lower()) for value, stem in found.items() for base in bases
        ]
        counts = Counter(name for _, name in names)
        clashing = {value for value, name in names if counts[name] > 1}
        if not clashing:
            break
        found |= {value: hashed_name(value) for value in clashing}
    return found
