"""Whatever engine runs, the ids are those of the tokenizers library on the file as it stands."""

import json
import random
import unicodedata

import numpy as np
import pytest
import tokenizers
from support.tokenizer import (
    GPT2,
    OWN_FOLDERS,
    SMOLLM2,
    TEXT,
    arrow,
    auto_encoder,
    expected_ids,
    rows,
    save_tokenizer,
    small_definition,
)
from tokenizers import models, normalizers, pre_tokenizers, trainers

from tokenmill.tokenizer import find_control, load, open_encoder, reference
from tokenmill.tokenizer.texts import Texts
from tokenmill.tokenizer.vocabulary import facts

pytestmark = pytest.mark.slow
PIECES = [
    *" \n\r\t\x0b\x0c\x00\x04\x1d\x85\xa0\u2003\u3000▁'’.,-/<>|_=éſİKß中文カー한😀\u200d\ufe0f\ufeff",
    *"\u0301\u0323\u0338\u0897\u1df6\u212a\u1100\u1161\U00011935\U00011930\U00016d67\U0001fae9",
    *[
        "  ",
        "   ",
        "\n\n",
        "\r\n",
        " " * 40,
        "the",
        " the",
        "The",
        "THE",
        "'s",
        "'LL",
        "e",
        "1",
        "23",
        "4567",
    ],
]


def scrambled(tokenizer, count):
    """Seeded mixtures of awkward pieces with whole and broken added tokens."""
    added = [token.content for token in reference(tokenizer).get_added_tokens_decoder().values()]
    tokens = added[:12] + added[-12:]
    pieces = PIECES + tokens + [token[:-1] for token in tokens[:4]]
    generator = random.Random(0)
    return ["".join(generator.choices(pieces, k=generator.randrange(9))) for _ in range(count)]


def assert_exact(tokenizer, texts, special_tokens="parse"):
    encoded = auto_encoder(tokenizer, special_tokens).encode(arrow(texts))
    expected = expected_ids(tokenizer, texts, special_tokens)
    assert [text[:200] for text, a, b in zip(texts, rows(encoded), expected, strict=True) if a != b][:5] == []
    assert encoded.ids.dtype == np.uint32
    return encoded


@pytest.fixture(scope="module", params=[GPT2, SMOLLM2, "qwen3", "cl100k_base", "gemma4", *OWN_FOLDERS])
def tokenizer(request):
    return load(request.param)


@pytest.fixture(scope="module")
def code_points():
    """Those that Unicode has given a meaning, and all the others."""
    characters = [chr(code) for code in range(0x110000) if not 0xD800 <= code <= 0xDFFF]
    defined = {c for c in characters if unicodedata.category(c) != "Cn" and c < "\U000f0000"}
    return sorted(defined), [c for c in characters if c not in defined]


def test_real_text_runs_on_a_fast_engine(tokenizer):
    assert auto_encoder(tokenizer).engine == (
        "tokenmill" if facts(tokenizer).has_byte_fallback else "gigatoken"
    )
    encoded = assert_exact(tokenizer, [*TEXT.split("\n\n"), TEXT, "Grüße, 世界! Привет 😀"])
    assert len(encoded.routed) == 0
    assert len(encoded.checked) > 0


def test_every_defined_code_point_beside_letters_digits_and_a_mark(tokenizer, code_points):
    defined, _ = code_points
    groups = [defined[start : start + 8] for start in range(0, len(defined), 8)]
    texts = ["".join(f"z{c}9 {c}\u0323" for c in group) for group in groups]
    encoded = assert_exact(tokenizer, texts)
    assert len(encoded.routed) < len(texts) / 20


def test_every_other_code_point_goes_to_the_reference(tokenizer, code_points):
    _, others = code_points
    found = auto_encoder(tokenizer)._fast.unicode_mismatches.find(Texts.from_arrow(arrow(others)))
    assert len(found) == len(others)
    assert_exact(tokenizer, [f"z{c}q9{c}\u0323 {c}8" for c in others[::200]])


def test_scrambled_text(tokenizer):
    assert_exact(tokenizer, scrambled(tokenizer, 5000))


def test_long_runs(tokenizer):
    units = [" ", "\n", " \n", "\t", "a", "7", "314159", "-", "中"]
    assert_exact(tokenizer, [f"{start}{unit * 5003}{end}" for unit in units for start, end in ("  ", "xy")])


@pytest.mark.parametrize("name", ["qwen3", SMOLLM2, *OWN_FOLDERS])
def test_text_mode_leaves_control_tokens_as_text(name):
    tokenizer = load(name)
    encoded = assert_exact(tokenizer, [*scrambled(tokenizer, 3000), " ".join(tokenizer.control)], "text")
    assert auto_encoder(tokenizer, "text").engine != "reference"
    assert len(find_control(tokenizer, encoded.ids)) == 0


def test_other_added_tokens_match_in_text_mode():
    encoded = auto_encoder(load("qwen3"), "text").encode(arrow(["<think><|im_end|>"]))
    assert encoded.ids[0] == 151667
    assert 151645 not in encoded.ids


def test_a_composition_newer_than_the_reference_is_routed():
    # Neither character is special by itself: only the pair shows that the engine's tables are newer.
    encoded = assert_exact(load("qwen3"), ["plain", "\U00011935\U00011930", "cafe\u0301", "a\u1df6\u0323"])
    assert encoded.routed.tolist() == [1, 3]


@pytest.mark.parametrize("intruder", ["", "\U000e0fff"], ids=["on the engine", "routed in pieces"])
def test_one_giant_document(tmp_path, intruder):
    tokenizer = save_tokenizer(tmp_path, small_definition("<|end|>", normalizer={"type": "NFC"}))
    giant = f"{TEXT}<|end|> cafe\u0301{intruder}" * (2_300_000 // len(TEXT) + 1)
    encoded = assert_exact(tokenizer, ["before", giant, "after"])
    assert encoded.routed.tolist() == ([1] if intruder else [])


def test_slices_and_empty_batches():
    tokenizer = load(GPT2)
    texts = ["skipped é", "", "kept \U000e0fff", "é", "skipped"]
    for engine in ("gigatoken", "splintr", "reference"):
        encoder = open_encoder(tokenizer, engine, special_tokens="parse", check="full", threads=2)
        assert rows(encoder.encode(arrow(texts)[1:4])) == expected_ids(tokenizer, texts[1:4])
        assert rows(encoder.encode(arrow([]))) == []
        assert rows(encoder.encode(arrow(["", ""]))) == [[], []]


def byte_level(**settings):
    return {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True} | settings


PLAIN = {"special": False}
NFC = {"type": "NFC"}
ODD_FILES = {
    "stripping tokens": lambda: small_definition(
        {"content": "<l>", "lstrip": True},
        {"content": "<r>", "rstrip": True},
        {"content": "<b>", "lstrip": True, "rstrip": True} | PLAIN,
    ),
    "single-word token": lambda: small_definition({"content": "THE", "single_word": True}),
    "normalised token": lambda: small_definition({"content": "Ké", "normalized": True}, normalizer=NFC),
    "overlapping tokens": lambda: small_definition({"content": "e1", "normalized": True} | PLAIN, "123"),
    "plain token inside a control token": lambda: small_definition("<|the|>", {"content": "the|"} | PLAIN),
    "white-space tokens": lambda: small_definition(
        {"content": " " * 5, "normalized": True} | PLAIN, {"content": "<m>", "lstrip": True}
    ),
    "gap in the ids": lambda: small_definition(
        {"content": "<a>", "id": 1500}, {"content": "<b>", "id": 2000}
    ),
    "lower case": lambda: small_definition("<S>", normalizer={"type": "Lowercase"}),
    "NFKC": lambda: small_definition("<s>", normalizer={"type": "NFKC"}),
    "prefix space": lambda: small_definition("<s>", pre_tokenizer=byte_level(add_prefix_space=True)),
    "no word splitting": lambda: small_definition("<s>", pre_tokenizer=byte_level(use_regex=False)),
}


@pytest.mark.parametrize("special_tokens", ["parse", "text"])
@pytest.mark.parametrize("oddity", ODD_FILES)
def test_odd_files(tmp_path, oddity, special_tokens):
    tokenizer = save_tokenizer(tmp_path, ODD_FILES[oddity]())
    assert_exact(tokenizer, [*scrambled(tokenizer, 3000), TEXT[:5000]], special_tokens)


def test_a_repeated_merge_takes_its_last_rank(tmp_path):
    definition = small_definition()
    definition["model"]["merges"] += definition["model"]["merges"][:40]
    tokenizer = save_tokenizer(tmp_path, definition)
    assert auto_encoder(tokenizer).engine == "gigatoken"
    assert_exact(tokenizer, TEXT.split("\n\n"))


def test_truncation_padding_dropout_and_templates_in_the_file_are_off(tmp_path):
    clean = save_tokenizer(tmp_path / "clean", small_definition("<s>"))
    built = tokenizers.Tokenizer.from_file(clean.path)
    built.enable_truncation(4)
    built.enable_padding(length=64)
    built.model.dropout = 0.5
    built.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1000)])
    tokenizer = save_tokenizer(tmp_path / "set", json.loads(built.to_str()))
    texts = ["x", TEXT[:2000]]
    for engine in ("gigatoken", "splintr", "reference"):
        encoder = open_encoder(tokenizer, engine, special_tokens="parse", check="sample", threads=1)
        assert rows(encoder.encode(arrow(texts))) == expected_ids(clean, texts)
    assert (tokenizer.bos, tokenizer.adds_bos, clean.adds_bos) == (1000, True, False)


@pytest.mark.parametrize("kind", ["WordPiece", "Unigram"])
def test_other_models_run_on_the_reference(tmp_path, kind):
    options = {"vocab_size": 400, "special_tokens": ["[UNK]"], "show_progress": False}
    if kind == "WordPiece":
        built, trainer = tokenizers.Tokenizer(models.WordPiece()), trainers.WordPieceTrainer(**options)
        built.normalizer, built.pre_tokenizer = (
            normalizers.BertNormalizer(),
            pre_tokenizers.BertPreTokenizer(),
        )
    else:
        built = tokenizers.Tokenizer(models.Unigram())
        trainer = trainers.UnigramTrainer(unk_token="[UNK]", **options)
        built.pre_tokenizer = pre_tokenizers.Metaspace()
    built.train_from_iterator([TEXT[:20000]], trainer)
    tokenizer = save_tokenizer(tmp_path, json.loads(built.to_str()))
    assert auto_encoder(tokenizer).engine == "reference"
    texts = [*scrambled(tokenizer, 500), TEXT]
    assert len(assert_exact(tokenizer, texts).routed) == len(texts)


def test_digits_are_cut_as_smollm_cuts_them_with_no_help_from_the_reference():
    tokenizer, generator = load(SMOLLM2), random.Random(0)
    pieces = [*"   \n\t\xa0\u3000109½²٣Ⅻ３𝟑a.'é中", "'s", "<|im_end|>", "<file_sep>"]
    texts = ["".join(generator.choices(pieces, k=generator.randrange(12))) for _ in range(20_000)]
    texts += [" " * ((1 << 19) + shift) + "1½" for shift in (-3, -1, 0, 1)]  # across the edge of a scan
    assert len(assert_exact(tokenizer, texts[:-4]).routed) == 0
    for text in texts[-4:]:
        assert len(assert_exact(tokenizer, [text]).routed) == 0
    assert assert_exact(tokenizer, ["a\x04b", "plain", "x\U00050000"]).routed.tolist() == [0, 2]
