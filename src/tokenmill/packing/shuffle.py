"""A seeded shuffle of any number of items, in constant memory.

Saved runs and the fingerprints of shuffled datasets depend on every detail here: never change its results.
"""

import hashlib
import json
import math
import operator

import numpy as np
from numpy.typing import NDArray

_Words = NDArray[np.uint64]

_ROUNDS = 8
# A Feistel network reaches few of the orders of a small set, so those are sorted by a hash instead.
_LARGEST_SORTED = 1024


def _scramble(words: _Words) -> _Words:
    """Mix bits as SplitMix64 does: a bijection in which every input bit affects every output bit."""
    words = (words ^ (words >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ (words >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return words ^ (words >> np.uint64(31))


class Permutation:
    """An order of `range(count)`. The key's parts are hashed together, so (1, 2) and (2, 1) are unrelated."""

    def __init__(self, count: int, *key: int | str) -> None:
        self.count = operator.index(count)
        parts = [part if isinstance(part, str) else operator.index(part) for part in key]
        digest = hashlib.shake_128(json.dumps([self.count, *parts]).encode()).digest(8 * _ROUNDS)
        self._round_keys = np.frombuffer(digest, "<u8")

    def take(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the item at each position."""
        if positions.size and not 0 <= positions.min() <= positions.max() < self.count:
            raise IndexError(f"positions must be from 0 to {self.count - 1}")
        if self.count <= _LARGEST_SORTED:
            hashes = _scramble(np.arange(self.count, dtype=np.uint64) ^ self._round_keys[0])
            return np.argsort(_scramble(hashes ^ self._round_keys[1]))[positions]
        items = self._feistel(positions.astype(np.uint64))
        # The network permutes a rectangle a little larger than `count`: walk on from the spare cells.
        while (spare := items >= self.count).any():
            items[spare] = self._feistel(items[spare])
        return items.astype(np.int64)

    def _feistel(self, cells: _Words) -> _Words:
        side = math.isqrt(self.count - 1) + 1
        high_size, low_size = np.uint64(side), np.uint64(-(-self.count // side))
        high, low = np.divmod(cells, low_size)
        for key in self._round_keys:
            # The hash loses a bit so that the sum cannot wrap, which would merge cells.
            high, low = low, (high + (_scramble(low ^ key) >> np.uint64(1))) % high_size
            high_size, low_size = low_size, high_size
        return high * low_size + low
