"""Options that are harmless alone and need care together."""

import pytest
from support.pipeline import EOD, documents, gpt2, make_texts, reference_documents, stream

import tokenmill
from tokenmill.errors import UsageError

pytestmark = pytest.mark.usefixtures("tiny_units")
TEXTS = make_texts(60)


def build(out, splits=("train",), **options):
    return tokenmill.build({split: iter(TEXTS) for split in splits}, out, tokenizer=gpt2(), **options)


@pytest.mark.parametrize("format", ["raw", "llmc"])
def test_a_bos_that_is_also_the_separator_ends_no_document(tmp_path, monkeypatch, format):
    expected = [[EOD, *document] for document in reference_documents(TEXTS)]
    # The second range begins between a separator and a BOS.
    monkeypatch.setattr("tokenmill.pipeline.merge.scan.SCAN_TOKENS", sum(map(len, expected[:30])))
    build(tmp_path / "stream", format=format, bos=True)
    assert tokenmill.convert(tmp_path / "stream", tmp_path / "out").bos == EOD
    assert documents(tmp_path / "out") == expected


def test_a_bos_that_was_moved_as_the_separator_is_no_bos(tmp_path):
    build(tmp_path / "stream", format="llmc", bos=True, eod="none")
    manifest = tokenmill.convert(tmp_path / "stream", tmp_path / "out", source_eod=EOD)
    assert (manifest.bos, manifest.eod) == (None, EOD)
    assert documents(tmp_path / "out") == reference_documents(TEXTS)


@pytest.mark.parametrize("dtype", ["uint32", "int32"])
def test_a_kept_store_of_another_type_than_the_output(tmp_path, dtype):
    build(tmp_path / "out", dtype=dtype, keep_store=tmp_path / "store")
    assert documents(tmp_path / "store") == documents(tmp_path / "out") == reference_documents(TEXTS)


def test_padded_forager_splits_and_their_combination_have_one_layout(tmp_path):
    manifest = build(tmp_path, ["a", "b"], format="forager", seq_len=64, remainder="pad", combined=True)
    assert manifest.splits["a"].padding
    a, b, both = (
        tmp_path / f"{name}/tokenized-samples/{name}-tokenized-samples.bin" for name in manifest.splits
    )
    assert both.read_bytes() == a.read_bytes() + b.read_bytes()
    assert stream(both, "combined") == stream(a, "a") + stream(b, "b")


@pytest.mark.parametrize(
    ("splits", "options", "message"),
    [
        (["all"], {}, "reserves the split name"),
        (["a..b"], {}, "does not accept the split name"),
        (["a", "b"], {"seq_len": 64, "remainder": "pad", "combined": True}, "other columns"),
    ],
)
def test_parquet_that_datasets_would_not_load_is_refused(tmp_path, splits, options, message):
    with pytest.raises(UsageError, match=message):
        build(tmp_path / "out", splits, format="parquet", **options)
    assert not (tmp_path / "out").exists()
