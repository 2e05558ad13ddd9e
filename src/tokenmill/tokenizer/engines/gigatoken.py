"""gigatoken: the fastest engine, whose caches must be kept in bounds."""

import os
import re
import threading
from typing import Any

import numpy as np
import orjson

from tokenmill.tokenizer import memory
from tokenmill.tokenizer.definition import assemble
from tokenmill.tokenizer.engines import digits
from tokenmill.tokenizer.texts import Texts
from tokenmill.tokenizer.types import EngineUnusable, Ids, Indices, TokenizerFile
from tokenmill.tokenizer.vocabulary import TokenizerFacts, engine_parts, facts, spell_bytes

_SMALL_BATCH_BYTES = 256 << 10
_GIANT_BATCH_BYTES = 32 << 20
_pool_lock = threading.Lock()
_pool_owner: int | None = None


def _has_pool(backend: Any, threads: int) -> bool:
    """Start gigatoken's one thread pool. A forked child inherits it without its threads."""
    import gigatoken

    global _pool_owner
    if _pool_owner is None:
        with _pool_lock:
            is_ours = "RAYON_NUM_THREADS" not in os.environ
            os.environ.setdefault("RAYON_NUM_THREADS", str(threads))
            # Even an empty text would fill one worker's cache now, while the other cores wait.
            backend.encode_batch(gigatoken.BytesSource([]), parallel=True)
            if is_ours:
                del os.environ["RAYON_NUM_THREADS"]
            _pool_owner = os.getpid()
    return _pool_owner == os.getpid()


def _check_added_tokens(added: list[dict[str, Any]]) -> None:
    for token in added:
        places = digits.cuts(Texts.from_strings([f"  {token['content']}"]).data)
        if len(places) or token["single_word"]:
            raise EngineUnusable(f"a cut at a digit could change the added token {token['content']!r}")


def _adapted(stored: bytes, vocab_size: int, cuts_at_digits: bool) -> bytes:
    """Give each byte a token, as gigatoken requires.

    The reference drops a byte that has none. The two then differ on its characters, so documents that hold
    one go to the reference, and these ids are never written.
    """
    model = orjson.loads(stored)
    if cuts_at_digits and re.search(rb"[0-9]", orjson.dumps(model["merges"])):
        raise EngineUnusable("it does not cut at digits, and some merges here join them")
    missing = sorted({spell_bytes(bytes([byte])) for byte in range(256)} - model["vocab"].keys())
    model["vocab"] |= {piece: vocab_size + number for number, piece in enumerate(missing)}
    return orjson.dumps(model)


class Gigatoken:
    package = "gigatoken"

    @staticmethod
    def is_for(known: TokenizerFacts) -> bool:
        return True

    def __init__(self, file: TokenizerFile, special_tokens: str) -> None:
        self._file, self._special_tokens = file, special_tokens
        self._turn = threading.Condition()
        self._calls = 0
        self._is_full = False
        self._load(after_reload=False)

    def _load(self, *, after_reload: bool) -> None:
        import gigatoken

        self._backend: Any = None  # so that the old caches are gone before the new ones come
        memory.give_back()
        settings, model = engine_parts(self._file, self._special_tokens)
        uncut = digits.without_digits(settings)
        self._cuts_at_digits = uncut is not None
        if self._cuts_at_digits:
            _check_added_tokens(settings["added_tokens"])
            settings["pre_tokenizer"] = uncut
        if "ByteLevel" in facts(self._file).steps and (
            self._cuts_at_digits or not facts(self._file).spells_any_text
        ):
            model = _adapted(model, facts(self._file).vocab_size, self._cuts_at_digits)
        self._backend = gigatoken.Tokenizer.from_json(assemble(settings, model)).backend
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
            if not self._cuts_at_digits:
                return self._encode(texts, threads)
            pieces, firsts = digits.in_pieces(texts)
            ids, offsets = self._encode(pieces, threads)
            return ids, offsets[firsts]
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
