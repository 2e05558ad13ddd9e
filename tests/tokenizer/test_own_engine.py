"""The C engine by itself, with no routing to hide a fault, against the tokenizers library."""

import itertools
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.tokenizer import (
    MARK_SPACES,
    OWN_FOLDERS,
    TEXT,
    auto_encoder,
    expected_ids,
    save_tokenizer,
    small_sentencepiece,
)

import tokenmill
from tokenmill.tokenizer import EngineUnusable, load
from tokenmill.tokenizer.bundled import BUNDLED
from tokenmill.tokenizer.engines import _bpe, bpe_tables
from tokenmill.tokenizer.engines.own_bpe import OwnBpe
from tokenmill.tokenizer.texts import Texts
from tokenmill.tokenizer.vocabulary import facts

PIECES = [
    *"  ▁▁\n\r\t\x0b\x1c\x00\x00\x7f\x85\xa0\u1680\u180e\u2003\u200b\u2028\u3000",
    *"<>/[]_.1aeé中文ーぁ한😀ᚠ𐌰\U0010ffff",
    *["the", " the", "self", "    return", "<0x41>", "> </", "\n\n", "ingly", "Привет"],
]
# Of a short key, of a long key, of the ids in either slot, and of the window that is cut at once.
LIMITS = (4, 15, 20, 46, 1024, 2048)


def encode(engine, texts):
    batch = Texts.from_strings(texts)
    ids, offsets = engine.encode(Texts(batch.data.copy(), batch.offsets), 1)  # with no byte to spare after it
    return [ids[start:end].tolist() for start, end in itertools.pairwise(offsets)]


def mixtures(tokenizer, count):
    generator = random.Random(0)
    added = [token["content"] for token in facts(tokenizer).added_tokens]
    tokens = added[:8] + generator.sample(added, min(len(added), 20)) + [t for t in added if t.isspace()][:4]
    pieces = PIECES + tokens + [part for token in tokens for part in (token[:-1], token[1:])]
    for _ in range(count):
        few = generator.choices(pieces, k=generator.choice([2, 5, 40]))
        yield "".join(generator.choices(few, k=generator.randrange(20)))
    for unit, limit in itertools.product([" ", "▁", "\n", "\0", "a", "=", "er", "中", "𐌰"], LIMITS):
        for length in {limit // size + more for size in (1, len(unit.encode())) for more in (-1, 0, 1)}:
            yield from (unit * length, f"x{unit * length}{generator.choice(pieces)}")


def assert_exact(tokenizer, special_tokens, count):
    texts = [*mixtures(tokenizer, count), *TEXT[:30_000].split("\n\n"), TEXT[:30_000]]
    engine, expected = OwnBpe(tokenizer, special_tokens), expected_ids(tokenizer, texts, special_tokens)
    for _ in ("merged", "from the cache"):
        got = encode(engine, texts)
        assert [text[:200] for text, a, b in zip(texts, got, expected, strict=True) if a != b][:5] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", [*(name for name, spec in BUNDLED.items() if not spec.splits), *OWN_FOLDERS])
def test_real_vocabularies(name):
    tokenizer = load(name)
    if facts(tokenizer).has_byte_fallback:
        assert_exact(tokenizer, "parse", 5000)
    assert (auto_encoder(tokenizer).engine == "tokenmill") == facts(tokenizer).has_byte_fallback


def metaspace(**settings):
    return {"normalizer": None, "pre_tokenizer": {"type": "Metaspace", "replacement": "▁"} | settings}


def prepend(text="▁"):
    return {
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": text}, MARK_SPACES]}
    }


def split(at):
    return {"type": "Split", "pattern": {"String": at}, "behavior": "MergedWithPrevious", "invert": False}


SPACINGS = {
    "none": {},
    "an idle split": {"pre_tokenizer": split(" ")},
    "prepend": prepend(),
    "first": metaspace(prepend_scheme="first", split=False),
    "always, split": metaspace(prepend_scheme="always", split=True),
    "never, split": metaspace(prepend_scheme="never", split=True),
    "the older spelling": metaspace(add_prefix_space=True),
}
PLAIN = {"special": False}
ADDED = {
    "overlapping": [
        *["<s>", "<s>>", "s><", "<|a b|>"],
        *({"content": text} | PLAIN for text in ("a b", "\n\n", "▁▁", "  x", "e", "\0é")),
    ],
    "stripping": [
        {"content": "<l>", "lstrip": True},
        {"content": "<r>", "rstrip": True},
        {"content": "b> ", "lstrip": True, "rstrip": True} | PLAIN,
    ],
}


@pytest.mark.parametrize("special_tokens", ["parse", "text"])
@pytest.mark.parametrize("added", ADDED)
@pytest.mark.parametrize("spacing", SPACINGS)
def test_every_accepted_configuration(tmp_path, spacing, added, special_tokens):
    tokenizer = save_tokenizer(tmp_path, small_sentencepiece(*ADDED[added], **SPACINGS[spacing]))
    assert_exact(tokenizer, special_tokens, 1500)


def with_model(change):
    definition = small_sentencepiece()
    change(definition["model"])
    return definition


def merge_bytes(model):
    model["vocab"]["<0x00>a"] = 1000
    model["merges"].append(["<0x00>", "a"])


DECLINED = {
    "this normalizer": lambda: small_sentencepiece(**prepend("a")),
    "this pre-tokenizer": lambda: small_sentencepiece(pre_tokenizer=split("▁")),
    "this mark": lambda: small_sentencepiece(**metaspace(replacement="_")),
    "single_word": lambda: small_sentencepiece({"content": "<s>", "single_word": True}),
    "normalized": lambda: small_sentencepiece({"content": "<s>", "normalized": True}),
    "strip white space": lambda: small_sentencepiece({"content": "<s>", "rstrip": True}, "\n\n"),
    "ignore_merges": lambda: with_model(lambda model: model.update(ignore_merges=True)),
    "end_of_word_suffix": lambda: with_model(lambda model: model.update(end_of_word_suffix="</w>")),
    "unknown token": lambda: with_model(lambda model: model["vocab"].pop("<0xE4>")),
    "share an id": lambda: with_model(lambda model: model["vocab"].update(twin=5)),
    "merges of bytes": lambda: with_model(merge_bytes),
}


@pytest.mark.parametrize("reason", DECLINED)
def test_what_is_not_implemented_is_declined(tmp_path, reason):
    with pytest.raises(EngineUnusable, match=reason):
        OwnBpe(save_tokenizer(tmp_path, DECLINED[reason]()), "parse")


def test_a_repeated_merge_takes_its_last_rank(tmp_path):
    definition = with_model(lambda model: model["merges"].extend(model["merges"][:40]))
    assert_exact(save_tokenizer(tmp_path, definition), "parse", 100)


@pytest.fixture
def tokenizer(tmp_path):
    return save_tokenizer(tmp_path / "tokenizer", small_sentencepiece("<s>", "\n\n"))


def test_a_run_of_millions_of_one_character(tokenizer):
    (block,) = expected_ids(tokenizer, [" " * 1024])
    assert len(set(block)) == 1
    assert encode(OwnBpe(tokenizer, "parse"), [" " * (2048 * 1024)]) == [block * 2048]


def test_threads_whose_caches_overflow(tokenizer):
    """So many distinct pieces that they push one another out of their slots."""
    letters = np.random.default_rng(0).choice(list("eeettaionsr_   "), (4, 60, 5000))
    batches = [["".join(row) for row in batch] for batch in letters]
    engine = OwnBpe(tokenizer, "parse")
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda texts: encode(engine, texts), batches * 2))
    assert results == [expected_ids(tokenizer, texts) for texts in batches] * 2


def test_damaged_tables_in_the_cache_are_made_again(tokenizer, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path / "cache"))
    OwnBpe(tokenizer, "parse")
    (path,) = (tmp_path / "cache").rglob("bpe-*")
    whole = path.read_bytes()
    for damaged in (b"", whole[:-8], whole[:-3000] + bytes(1000) + whole[-2000:], whole[::-1]):
        path.write_bytes(damaged)
        assert encode(OwnBpe(tokenizer, "parse"), [TEXT[:5000]]) == expected_ids(tokenizer, [TEXT[:5000]])
        assert path.read_bytes() == whole


def test_no_tables_and_no_bytes_lead_out_of_bounds(tokenizer):
    """Past the checksum, wrong ids are for the checks to find. Best run under a sanitizer."""
    generator, text = np.random.default_rng(0), Texts.from_strings([*mixtures(tokenizer, 200)][:400])
    for round in range(60):
        tables = [table.copy() for table in bpe_tables.load_tables(tokenizer, "parse")]
        data = text.data.copy()
        for part in (*tables, data):
            if generator.random() < 0.4:
                places = generator.integers(len(part), size=len(part) // generator.choice([1, 10, 100]))
                part[places] = generator.integers(256, size=len(places))
        tables[0][:8].view(np.uint32)[:] = round % 5, round % 2
        cut = generator.integers(1, len(tables))
        tables[cut] = tables[cut][: generator.integers(8, len(tables[cut]))].copy()
        room = len(data) * (2 if round % 5 else 1) + _bpe.SPARE_IDS
        ids, ends = np.zeros(room + 64, np.uint32), np.empty_like(text.offsets)
        _bpe.encode(*tables, np.zeros(_bpe.CACHE_BYTES, np.uint8), data, text.offsets, ids[:room], ends)
        assert (np.diff(ends) >= 0).all() and ends[-1] <= room and not ids[room:].any()


@pytest.mark.parametrize("offsets", [[0, 4], [-1, 3], [2, 1]])
def test_documents_outside_the_text_are_refused(tokenizer, offsets):
    with pytest.raises(ValueError, match="outside the text"):
        OwnBpe(tokenizer, "parse").encode(Texts(np.zeros(3, np.uint8), np.array(offsets)), 1)


@pytest.mark.slow
def test_without_the_extension_the_next_engine_gives_the_same_data(tmp_path, monkeypatch, caplog):
    def build(name):
        # Another file each time, or this process would remember the engine.
        save_tokenizer(tmp_path / name, small_sentencepiece("<eos>", f"<{name}>"))
        return tokenmill.build(iter(TEXT.split("\n\n")), tmp_path / f"{name}-out", tokenizer=tmp_path / name)

    built = build("with")
    assert (built.tokenization["engine"], caplog.text) == ("tokenmill", "")
    monkeypatch.setitem(sys.modules, _bpe.__name__, None)
    without = build("without")
    assert without.tokenization["engine"] != "tokenmill"
    assert without.splits["train"].fingerprint == built.splits["train"].fingerprint
    assert "times as long" in without.tokenization["passed_over"]["tokenmill"]
    assert caplog.text.count("C compiler") == 1
