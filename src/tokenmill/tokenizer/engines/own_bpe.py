"""tokenmill's own engine, for SentencePiece-style BPE, on which no library is fast."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokenmill.tokenizer.engines.bpe_tables import LAYOUT, RULES, load_tables
from tokenmill.tokenizer.texts import Texts
from tokenmill.tokenizer.types import EngineNotBuilt, Ids, Indices, TokenizerFile
from tokenmill.tokenizer.vocabulary import TokenizerFacts

_CACHE_LINE_BYTES = 128


def _extension() -> Any:
    with contextlib.suppress(ImportError):
        extension = importlib.import_module("tokenmill.tokenizer.engines._bpe")
        if extension.LAYOUT == LAYOUT:  # in a checkout it may be older than the rest
            return extension
    raise EngineNotBuilt(
        "tokenmill's own engine was not compiled, and builds with this tokenizer take about four times as "
        "long without it. Install a C compiler and Python's headers, then tokenmill again with "
        "pip install --force-reinstall --no-deps --no-cache-dir."
    )


class OwnBpe:
    package = "tokenmill"

    @staticmethod
    def is_for(known: TokenizerFacts) -> bool:
        return known.has_byte_fallback

    def __init__(self, file: TokenizerFile, special_tokens: str) -> None:
        self._tables = load_tables(file, special_tokens)
        self._extension = _extension()
        self._ids_a_byte = 2 if self._tables.rules.view(RULES)["prefix"][0] else 1
        self._idle_caches: list[NDArray[np.uint8]] = []

    @contextlib.contextmanager
    def _cache(self) -> Iterator[NDArray[np.uint8]]:
        """Lend a cache. There are as many as there were calls at once."""
        try:
            cache = self._idle_caches.pop()
        except IndexError:
            size = self._extension.CACHE_BYTES
            cache = np.zeros(size + _CACHE_LINE_BYTES, np.uint8)
            cache = cache[-cache.ctypes.data % _CACHE_LINE_BYTES :][:size]
        yield cache
        self._idle_caches.append(cache)

    def encode(self, texts: Texts, threads: int) -> tuple[Ids, Indices]:
        ids = np.empty(len(texts.data) * self._ids_a_byte + self._extension.SPARE_IDS, np.uint32)
        ends = np.empty_like(texts.offsets)
        with self._cache() as cache:
            self._extension.encode(*self._tables, cache, texts.data, texts.offsets, ids, ends)
        return ids[: ends[-1]], ends
