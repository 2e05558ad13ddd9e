"""gigatoken: the fastest engine, whose caches must be kept in bounds."""

import functools
import os
import threading
from typing import Any

import numpy as np

from tokenmill.tokenizer import memory
from tokenmill.tokenizer.texts import Texts
from tokenmill.tokenizer.types import Ids, Indices, TokenizerFile
from tokenmill.tokenizer.vocabulary import TokenizerFacts, engine_definition

_SMALL_BATCH_BYTES = 256 << 10
_GIANT_BATCH_BYTES = 32 << 20
_pool_lock = threading.Lock()
_pool_owner: int | None = None


def _has_pool(backend: Any, threads: int) -> bool:
    """Start gigatoken's one thread pool. A forked child inherits it without its threads."""
    global _pool_owner
    if _pool_owner is None:
        with _pool_lock:
            is_ours = "RAYON_NUM_THREADS" not in os.environ
            os.environ.setdefault("RAYON_NUM_THREADS", str(threads))
            backend.encode_batch([""], parallel=True)
            if is_ours:
                del os.environ["RAYON_NUM_THREADS"]
            _pool_owner = os.getpid()
    return _pool_owner == os.getpid()


class Gigatoken:
    package = "gigatoken"

    @staticmethod
    def is_for(known: TokenizerFacts) -> bool:
        return True

    def __init__(self, file: TokenizerFile, special_tokens: str) -> None:
        self._definition = functools.partial(engine_definition, file, special_tokens)
        self._turn = threading.Condition()
        self._calls = 0
        self._is_full = False
        self._load(after_reload=False)

    def _load(self, *, after_reload: bool) -> None:
        import gigatoken

        self._backend: Any = None  # so that the old caches are gone before the new ones come
        memory.give_back()
        self._backend = gigatoken.Tokenizer.from_json(self._definition()).backend
        self._is_sentencepiece = type(self._backend).__name__ == "SentencePieceTokenizer"
        self._watch = memory.CacheWatch(after_reload=after_reload)
        memory.give_back()

    def encode(self, texts: Texts, threads: int) -> tuple[Ids, Indices]:
        with self._turn:
            if not self._is_sentencepiece and self._watch.is_full(len(texts.data), threads):
                self._is_full = True
            # A call under way would keep the old caches alive beside the new ones.
            self._turn.wait_for(lambda: not (self._is_full and self._calls))
            if self._is_full:
                self._load(after_reload=True)
                self._is_full = False
            self._calls += 1
        try:
            return self._encode(texts, threads)
        finally:
            with self._turn:
                self._calls -= 1
                self._turn.notify_all()

    def _encode(self, texts: Texts, threads: int) -> tuple[Ids, Indices]:
        import awkward as ak

        backend, size = self._backend, len(texts.data)
        # Outside the pool, byte-level calls queue for one worker, whereas SentencePiece calls run side by
        # side, each with a cache for the whole batch.
        pool_from = _GIANT_BATCH_BYTES if self._is_sentencepiece else _SMALL_BATCH_BYTES
        wants_pool = threads > 1 and size > pool_from
        documents = ak.contents.ListOffsetArray(
            ak.index.Index64(texts.offsets), ak.contents.NumpyArray(texts.data)
        )
        rows = backend.encode_batch(
            ak.Array(documents), parallel=wants_pool and _has_pool(backend, threads)
        ).layout
        return np.asarray(rows.content.data), np.asarray(rows.offsets.data, np.int64)
