"""The pages of streamed indexes that have been fetched, in a fixed amount of memory."""

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.storage import overlap

MEMORY_BYTES = 256 << 20
_PAGE_VALUES = 256
_MOST_WHOLE_PAGES = 8192


class IndexPages:
    def __init__(self, count: int) -> None:
        self._count, self._pages = count, dict[int, NDArray[Any]]()
        self.whole: NDArray[Any] | None = None

    def take(self, read: Callable[[int, int], NDArray[Any]], indices: NDArray[np.int64]) -> NDArray[Any]:
        numbers, places = np.unique(indices // _PAGE_VALUES, return_inverse=True)
        pages, total = self._pages, -(-self._count // _PAGE_VALUES)
        missing = [number for number in numbers.tolist() if number not in pages]
        # Once much of it is needed, one request is cheaper than all those to come.
        if missing and total <= min(4 * (len(pages) + len(missing)), _MOST_WHOLE_PAGES):
            self.whole, self._pages = _counted(read(0, self._count)), {}
            return self.whole[indices]

        def fetch(number: int) -> NDArray[Any]:
            return _counted(read(number * _PAGE_VALUES, min((number + 1) * _PAGE_VALUES, self._count)))

        pages.update(zip(missing, overlap.each(fetch, missing), strict=True))
        joined = np.concatenate([pages[number] for number in numbers.tolist()])
        return np.take(joined, places * _PAGE_VALUES + indices % _PAGE_VALUES)


_held: dict[Hashable, IndexPages] = {}
_held_bytes = 0


def _counted(values: NDArray[Any]) -> NDArray[Any]:
    """Note new pages. When memory is full all are dropped, since those that matter are soon back."""
    global _held_bytes
    _held_bytes += values.nbytes
    if _held_bytes > MEMORY_BYTES:
        _held.clear()
        _held_bytes = 0
    return values


def pages_of(key: Hashable, count: int) -> IndexPages:
    return _held.get(key) or _held.setdefault(key, IndexPages(count))
