"""Engines that are made to go wrong, and what catches each."""

import itertools
import multiprocessing
import pickle
import random
import string
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.tokenizer import TEXT, arrow, expected_ids, rows, save_tokenizer, small_definition

from tokenmill.errors import UsageError
from tokenmill.tokenizer import (
    EngineMismatch,
    EngineUnusable,
    encoder,
    engine_names,
    engines,
    memory,
    open_encoder,
    provenance,
)
from tokenmill.tokenizer.parity import sample as checker

PARAGRAPHS = TEXT.split("\n\n")


@pytest.fixture
def tokenizer(tmp_path, monkeypatch):
    """One that no other test has taught this process or the cache anything about."""
    monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path / "cache"))
    return save_tokenizer(tmp_path / "tokenizer", small_definition(f"<|{tmp_path.name}|>"))


def open_fast(tokenizer, check="sample", threads=2):
    return open_encoder(tokenizer, "gigatoken", special_tokens="parse", check=check, threads=threads)


@pytest.fixture
def spoil(monkeypatch):
    """Make gigatoken get the ids of the documents that hold `trigger` wrong."""

    def install(trigger, change=lambda ids: np.add(ids[-1:], 1, out=ids[-1:])):
        class Spoilt(engines.Gigatoken):
            def encode(self, texts, threads):
                ids, offsets = super().encode(texts, threads)
                for index in range(len(texts)):
                    if trigger in texts.string(index):
                        change(ids[offsets[index] : offsets[index + 1]])
                return ids, offsets

        monkeypatch.setitem(engines.ENGINES, "gigatoken", Spoilt)

    return install


@pytest.mark.parametrize(("trigger", "reason"), [("\r\n\r\n", "on the probe"), ("~", "the character '~'")])
def test_an_engine_that_fails_a_probe_is_unusable(tokenizer, spoil, trigger, reason):
    spoil(trigger)
    for _ in ("learnt", "remembered"):
        with pytest.raises(EngineUnusable, match=reason):
            open_fast(tokenizer)
    assert engine_names(tokenizer, "auto") == ["gigatoken", "splintr", "reference"]


@pytest.mark.parametrize("character", ["\x1b", "é", "ʬ", "ᚠ", "𝔸"])
def test_a_disputed_character_is_found_by_comparison_and_routed(tokenizer, spoil, character):
    spoil(character)
    neighbour = chr(ord(character) + 1)
    texts = ["plain", f"{character} first", neighbour, "", f"last {character}", "x" * 600_000 + character]
    encoded = open_fast(tokenizer).encode(arrow(texts))
    assert rows(encoded) == expected_ids(tokenizer, texts)
    assert encoded.routed.tolist() == [1, 4, 5]
    assert not set(encoded.checked) & set(encoded.routed)


def test_the_sample_catches_a_common_fault(tokenizer, spoil):
    spoil("zebra crossing")
    with pytest.raises(EngineMismatch, match=r"gigatoken disagrees .* from token") as caught:
        open_fast(tokenizer).encode(arrow(["fine", "a zebra crossing"]))
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (copy.engine, copy.index, str(copy)) == ("gigatoken", 1, str(caught.value))


def test_the_full_check_catches_a_fault_that_the_sample_misses(tokenizer, spoil):
    spoil("zebra crossing")
    texts = [f"document {number:014}" for number in range(3000)]
    unchecked = min(set(range(1000, 3000)) - set(open_fast(tokenizer).encode(arrow(texts)).checked))
    texts[unchecked] = "document zebra crossing"
    open_fast(tokenizer).encode(arrow(texts))
    with pytest.raises(EngineMismatch) as caught:
        open_fast(tokenizer, "full").encode(arrow(texts))
    assert caught.value.index == unchecked


def test_a_long_document_is_checked_on_its_real_ids(tokenizer, spoil):
    spoil("zebra crossing", lambda ids: ids[::1000].fill(0))
    with pytest.raises(EngineMismatch):
        open_fast(tokenizer).encode(arrow([f"zebra crossing {TEXT}"]))


def test_an_engine_that_crashes_is_a_mismatch(tokenizer, spoil):
    class Panic(BaseException):
        pass

    def crash(ids):
        raise Panic("index out of bounds")

    spoil("zebra crossing", crash)
    with pytest.raises(EngineMismatch, match="index out of bounds"):
        open_fast(tokenizer).encode(arrow(["zebra crossing"]))


def test_the_sample_is_small_repeatable_and_spread(tokenizer):
    batch = arrow([f"{number} {'word ' * 40}" for number in range(4000)])
    checked = open_fast(tokenizer).encode(batch).checked
    assert checked.tolist() == open_fast(tokenizer, threads=1).encode(batch).checked.tolist()
    assert len(checked) < 40
    assert set(checked // 1000) == {0, 1, 2, 3}
    assert len(open_fast(tokenizer, "full").encode(batch).checked) == 4000


@pytest.mark.parametrize("unit", [TEXT, " ", "a", "1234567"], ids=["text", "spaces", "letters", "digits"])
def test_the_reference_sees_little_of_a_giant_document(tokenizer, monkeypatch, unit):
    fast = open_fast(tokenizer)
    seen, real = [], checker.reference_ids
    monkeypatch.setattr(checker, "reference_ids", lambda *call: seen.extend(call[2]) or real(*call))
    assert fast.encode(arrow([unit * (2_000_000 // len(unit))])).checked.tolist() == [0]
    assert 0 < sum(map(len, seen)) < 40_000


def test_a_routed_giant_is_cut_only_where_that_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(encoder, "_GIANT_BYTES", 10_000)
    monkeypatch.setattr(encoder, "_PIECE_CHARACTERS", 1000)
    tokenizer = save_tokenizer(tmp_path, small_definition({"content": "to be", "special": False}))
    texts = ["to be or to be to be " * 2000 + "\U000e0fff"]
    assert rows(open_fast(tokenizer).encode(arrow(texts))) == expected_ids(tokenizer, texts)


def test_many_threads_share_an_encoder(tokenizer):
    fast = open_fast(tokenizer, threads=4)
    batches = [
        [*PARAGRAPHS * (1 + number % 4), chr(0x400 + 64 * number), "\U000e0fff"] for number in range(12)
    ]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda texts: rows(fast.encode(arrow(texts))), batches))
    assert results == [expected_ids(tokenizer, texts) for texts in batches]


def count_tokens(tokenizer, texts):
    return len(open_fast(tokenizer).encode(arrow(texts)).ids)


@pytest.mark.filterwarnings("ignore:.*fork.*")
def test_a_forked_child_does_not_wait_for_the_parents_threads(tokenizer):
    texts = [TEXT] * 50
    count = count_tokens(tokenizer, texts)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(count_tokens, (tokenizer, texts)).get(timeout=60) == count


def test_the_engine_is_reloaded_when_its_caches_outgrow_the_limit(tokenizer, monkeypatch):
    monkeypatch.setattr(memory, "CACHE_BYTES_PER_THREAD", 4 << 20)
    monkeypatch.setattr(memory, "_SETTLING_BYTES_PER_THREAD", 1 << 20)
    monkeypatch.setattr(memory, "_UNMEASURED_BYTES_PER_THREAD", 4 << 20)
    fast = open_fast(tokenizer, threads=1)
    first = fast._fast.engine._backend
    generator = random.Random(0)
    for _ in range(40):
        words = "".join(generator.choices(string.ascii_lowercase + "    ", k=500_000))
        fast.encode(arrow([words]))
        if fast._fast.engine._backend is not first:
            break
    assert fast._fast.engine._backend is not first
    assert rows(fast.encode(arrow(PARAGRAPHS))) == expected_ids(tokenizer, PARAGRAPHS)


def test_ids_are_right_when_the_engine_is_reloaded_between_the_calls_of_many_threads(tokenizer, monkeypatch):
    fast = open_fast(tokenizer, threads=4)
    first, batches = fast._fast.engine._backend, itertools.count(1)
    monkeypatch.setattr(memory.CacheWatch, "is_full", lambda *_: next(batches) % 10 == 0)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: rows(fast.encode(arrow(PARAGRAPHS))), range(40), timeout=60))
    assert fast._fast.engine._backend is not first
    assert results == [expected_ids(tokenizer, PARAGRAPHS)] * 40


def test_provenance_names_the_engine_and_the_reference(tokenizer):
    record = provenance(tokenizer, "splintr")
    assert record["engine"] == "splintr"
    assert record["reference"].endswith("the tokenizer.json of ./tokenizer")
    assert not record["reference_is_derived"]
    assert "probes" in record
    assert "probes" not in provenance(tokenizer, "reference")


def test_bad_options(tokenizer):
    with pytest.raises(UsageError, match="--engine"):
        engine_names(tokenizer, "fastest")
    with pytest.raises(UsageError, match="--check"):
        open_fast(tokenizer, check="none")
    with pytest.raises(UsageError, match="--special-tokens"):
        open_encoder(tokenizer, "reference", special_tokens="drop", check="sample", threads=1)
