"""Other people's files: what is inferred, what is asked for, and converting them."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.pipeline import (
    EOD,
    documents,
    gpt2,
    joined,
    make_chats,
    make_texts,
    read_split,
    reference_documents,
    stream,
    whole,
)

import tokenmill
from tokenmill import TokenmillError
from tokenmill.formats import find_dataset
from tokenmill.formats.split_names import split_of

pytestmark = pytest.mark.usefixtures("tiny_units")
DOCUMENTS = reference_documents(make_texts(150))
RANDOM = np.random.default_rng(0)


def raw_file(folder, ids, dtype="<u2", name="train.bin"):
    folder.mkdir(exist_ok=True)
    np.array(ids, dtype).tofile(folder / name)
    return folder


@pytest.mark.parametrize(
    ("vocabulary", "dtype"),
    [(65, "<u2"), (50_257, "<u2"), (65, "<u4"), (50_257, "<u4"), (262_144, "<u4"), (262_144, "<u8")],
)
@pytest.mark.parametrize("count", [40, 41, 100_001])
def test_the_width_of_bare_tokens_is_inferred(tmp_path, vocabulary, dtype, count):
    ids = RANDOM.integers(0, vocabulary, count).tolist()
    assert stream(raw_file(tmp_path, ids, dtype)) == ids


@pytest.mark.parametrize("ids", [[0] * 1000, [9906, 0], RANDOM.integers(0, 5, 1000)])
def test_where_the_bytes_do_not_settle_it_the_argument_is_named(tmp_path, ids):
    raw_file(tmp_path / "in", ids)
    with pytest.raises(TokenmillError, match="Give dtype="):
        tokenmill.open(tmp_path / "in", seq_len=1)
    with pytest.raises(TokenmillError, match="Give --source-dtype"):
        tokenmill.convert(tmp_path / "in", tmp_path / "out", format="raw")
    tokenmill.convert(tmp_path / "in", tmp_path / "out", format="raw", source_dtype="uint16")
    assert stream(tmp_path / "out") == list(ids)


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("qa.bin", "qa"),
        ("val/part-0001.bin", "val"),
        ("fineweb_val_000000.bin", "val"),
        ("shard_00003.bin", "train"),
        ("code_00003.bin", "code"),
        ("data/held_out-00000-of-00002.parquet", "held_out"),
        ("test_text_document.idx", "test"),
    ],
)
def test_split_names(name, split):
    assert split_of(name, stem_names_split=True) == split


def test_reference_dataset_b_without_a_manifest(tmp_path):
    for name, ids in (("qa", DOCUMENTS[0]), ("chat", DOCUMENTS[1]), ("combined", joined(DOCUMENTS[:2]))):
        raw_file(tmp_path / "B", ids, "<u4", f"{name}.bin")
    with pytest.raises(TokenmillError, match="chat, combined, qa"):
        tokenmill.open(tmp_path / "B")
    assert whole(read_split(tmp_path / "B/qa.bin", "qa").tokens) == DOCUMENTS[0]
    assert list(tokenmill.convert(tmp_path / "B", tmp_path / "out", source_eod=EOD).splits) == ["chat", "qa"]


def test_records_that_are_no_rows_and_text_parquet_are_refused(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq
    from array_record.python.array_record_module import ArrayRecordWriter

    writer = ArrayRecordWriter(str(tmp_path / "a.arrayrecord"), "group_size:1")
    for size in (8, 12):
        writer.write(bytes(size))
    writer.close()
    with pytest.raises(TokenmillError, match="several lengths"):
        tokenmill.open(tmp_path / "a.arrayrecord")
    pq.write_table(pa.table({"text": ["a"]}), tmp_path / "b.parquet")
    with pytest.raises(TokenmillError, match="tokenmill build"):
        tokenmill.open(tmp_path / "b.parquet")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "megatron"}, "Give --source-eod"),
        ({"format": "raw", "shuffle": True}, "Give --source-eod"),
        ({"format": "llmc"}, "Give --source-eod"),
        ({"source_eod": 12345}, "12345 does not occur"),
        ({"format": "raw", "dtype": "uint16"}, "highest token id, 70,000"),
        ({"format": "raw", "tokenizer": "gpt2"}, "70,000, which is no token of"),
    ],
)
def test_conversions_that_would_go_wrong_write_no_data(tmp_path, options, message):
    source = raw_file(tmp_path / "in", [*joined(DOCUMENTS), 70_000], "<u4")
    with pytest.raises(TokenmillError, match=message):
        tokenmill.convert(
            source, tmp_path / "out", **options | ({"tokenizer": gpt2()} if "tokenizer" in options else {})
        )
    assert {path.name for path in tmp_path.glob("out/*")} <= {"tokenmill.incomplete", ".tokenmill-work"}


def test_a_tokenizer_supplies_the_separator_and_the_tail_is_a_document(tmp_path):
    source = raw_file(tmp_path / "in", [*joined(DOCUMENTS), 1, 2])
    manifest = tokenmill.convert(source, tmp_path / "out", format="megatron", tokenizer=gpt2())
    assert documents(tmp_path / "out") == [*DOCUMENTS, [1, 2]]
    assert (manifest.eod_text, manifest.tokenizer.vocab_size) == ("<|endoftext|>", 50_257)


def test_losses_are_said(tmp_path):
    tokenmill.build(iter(make_texts(150)), tmp_path / "store", tokenizer=gpt2())
    manifest = tokenmill.convert(tmp_path / "store", tmp_path / "out", format="forager", seq_len=1000)
    assert manifest.splits["train"].token_accounts.dropped == {"remainder": len(joined(DOCUMENTS)) % 1000}
    assert any("keeps no document bounds" in notice for notice in manifest.notices)
    starts = np.cumsum([0, *map(len, DOCUMENTS)])
    cut = [
        end
        for start, end in zip(starts, np.minimum(starts[1:], manifest.splits["train"].tokens), strict=False)
        if start // 1000 < (end - 1) // 1000
    ]
    assert manifest.splits["train"].cut_documents == len(cut)
    assert tokenmill.convert(tmp_path / "out", tmp_path / "again", format="arrayrecord").row_len == 1001


def test_merging_keeps_order_masks_and_origins(tmp_path):
    text, chat, other = (tmp_path / name for name in ("text", "chat", "other"))
    tokenmill.build(
        {"train": iter(make_texts(150)), "val": iter(["a"])}, text, tokenizer=gpt2(), dtype="uint32"
    )
    tokenmill.build(iter(make_chats(9)), chat, tokenizer=gpt2(), chat_template="chatml")
    manifest = tokenmill.convert([text, chat], tmp_path / "out")
    assert documents(tmp_path / "out") == DOCUMENTS + documents(chat)
    masks = [[1] * len(document) for document in DOCUMENTS] + documents(chat, column="mask")
    assert documents(tmp_path / "out", column="mask") == masks
    assert [
        manifest.inputs[source].documents for _, source, _ in whole(read_split(tmp_path / "out").origins)
    ] == [150] * 150 + [9] * 9
    assert documents(tmp_path / "out", "val") == [[64, EOD]]

    tokenmill.build(iter(["a"]), other, tokenizer="cl100k_base")
    with pytest.raises(TokenmillError, match="disagree on the tokenizer"):
        tokenmill.convert([text, other], tmp_path / "mixed")
    with pytest.raises(TokenmillError, match="cannot be the output"):
        tokenmill.convert(text, text, format="raw", force=True)


def test_a_folder_or_file_inside_a_dataset_finds_its_manifest(tmp_path):
    inputs = {"train": iter(make_texts(150)), "val": iter(make_texts(9))}
    tokenmill.build(inputs, tmp_path, tokenizer=gpt2(), format="arrayrecord", seq_len=8, shard_tokens=3000)
    for path in ("val", "val/shard_00000.arrayrecord"):
        found = find_dataset(tmp_path / path)
        assert (list(found.files), found.manifest.eod) == (["val"], EOD)
    assert stream(tmp_path / "train/shard_00001.arrayrecord") == joined(DOCUMENTS)[2997 : 2 * 2997]


@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("tokens_combined_000000.bin", "combined"),
        ("tokens_qa_000001.bin", "qa"),
        ("part-0.parquet", "train"),
        ("shard_99.bin", "train"),
        ("7.parquet", "train"),
        ("val-1.parquet", "val"),
        ("test-1-of-2.parquet", "test"),
        ("stage2.bin", "stage2"),
    ],
)
def test_a_shards_number_is_no_part_of_its_split(name, split):
    assert split_of(name, stem_names_split=not name.startswith("tokens_")) == split


def parquet_file(path, **columns):
    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.table(columns), path)
    return path


def test_wide_unsigned_ids_merge_with_signed_ones(tmp_path):
    wide = raw_file(tmp_path / "wide", range(1000, 1100), "<u8")
    signed = parquet_file(tmp_path / "signed/train.parquet", input_ids=[[1, 2, 3], [4, 5]])
    tokenmill.convert([wide, signed], tmp_path / "out", format="raw", dtype="int64")
    assert stream(tmp_path / "out") == [*range(1000, 1100), 1, 2, 3, 4, 5]


def test_a_mask_in_only_some_files_is_not_dropped(tmp_path):
    files = [
        parquet_file(tmp_path / "in/000.parquet", input_ids=[[1, 2], [3]]),
        parquet_file(tmp_path / "in/001.parquet", input_ids=[[4, 5], [6]], labels=[[-100, 5], [6]]),
    ]
    with pytest.raises(TokenmillError, match="has the column labels"):
        tokenmill.convert(tmp_path / "in", tmp_path / "out")
    tokenmill.convert(files, tmp_path / "out")
    assert documents(tmp_path / "out", column="mask") == [[1, 1], [1], [0, 1], [1]]


def test_a_separator_that_the_documents_lack_is_not_assumed(tmp_path):
    bare = parquet_file(tmp_path / "bare/train.parquet", input_ids=[[1, 2], [3]])
    ended = parquet_file(tmp_path / "ended/train.parquet", input_ids=[[1, 2, EOD], [3, EOD]])
    assert tokenmill.convert(ended, tmp_path / "a", format="raw", tokenizer=gpt2()).eod == EOD
    guessed = tokenmill.convert(bare, tmp_path / "b", format="raw", tokenizer=gpt2())
    assert guessed.eod is None
    assert "No separator is known" in " ".join(guessed.notices)
    named = tokenmill.convert(bare, tmp_path / "c", format="raw", source_eod=9)
    assert "do not end in the separator, 9" in " ".join(named.notices)


def test_the_output_cannot_lie_in_a_foreign_folder(tmp_path):
    raw_file(tmp_path, joined(DOCUMENTS))
    with pytest.raises(TokenmillError, match="is being read"):
        tokenmill.convert(tmp_path, tmp_path / "out", format="raw")
    tokenmill.convert(tmp_path / "train.bin", tmp_path / "out", format="raw")
    assert stream(tmp_path / "out") == joined(DOCUMENTS)
