"""The layouts of the three reference datasets, against the tools that made and read them."""

import json
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.pipeline import EXAMPLES, contents, data_files, gpt2, joined, make_texts, write_jsonl

import tokenmill
from tokenmill import tokenizer as tokenizers

pytestmark = pytest.mark.slow


def reference_encoder(name):
    reference = tokenizers.reference(tokenizers.load(name))
    return lambda text: reference.encode(text, add_special_tokens=False).ids


def test_a_equals_what_data_forager_writes_and_loads_in_a_dataloader(tmp_path, tiny_units):
    from data_forager.datasets.tokens import TokensDataset
    from data_forager.indexers.tokenization_indexer import create_tokenize_and_index_jsonl_text_func
    from torch.utils.data import DataLoader

    ours, theirs = tmp_path / "ours", tmp_path / "theirs"
    options = {"tokenizer": "qwen3", "context_length": 256, "eod_token": "pad", "format": "forager"}
    manifest = tokenmill.build(out=ours, splits_dir=EXAMPLES / "splits", **options)
    for split in ("train", "val", "test"):
        create_tokenize_and_index_jsonl_text_func(
            tokenizer_func=reference_encoder("qwen3"),
            eos_idx=151643,
            input_file_paths=[str(EXAMPLES / "splits" / f"{split}.jsonl")],
            output_base_path=str(theirs / split),
            sample_size=256,
            token_dtype=np.uint32,
        )()
    assert len(contents(theirs)) == 9
    assert data_files(contents(ours)) == contents(theirs)

    dataset = TokensDataset.create_from_index_on_filesystem(str(ours / "train"), token_dtype=np.uint32)
    batches = list(DataLoader(dataset, batch_size=8, collate_fn=np.stack))
    assert np.concatenate(batches).shape == (manifest["splits"]["train"]["rows"], 256)
    np.testing.assert_array_equal(np.concatenate(batches), tokenmill.open(theirs)[:])


def test_b_has_the_published_ids_and_a_combined_file(tmp_path):
    inputs = {
        "completions": write_jsonl(tmp_path / "facts.jsonl", ["Hello world"]),
        "qa": write_jsonl(tmp_path / "qa.jsonl", [{"question": "Hello", "answer": "Hello world"}]),
        "chat": write_jsonl(tmp_path / "chat.jsonl", ["<|system|>Hello<|user|>Hello<|assistant|>Hello"]),
    }
    out = tmp_path / "B"
    manifest = tokenmill.build(inputs, out, tokenizer="cl100k_base", format="raw", combined=True)

    def ids(name):
        return [value for (value,) in struct.iter_unpack("<I", (out / f"{name}.bin").read_bytes())]

    assert ids("completions") == [9906, 1917, 100257]
    assert ids("qa") == [100278, 9906, 100279, 9906, 1917, 100257]
    assert ids("chat") == [100277, 9906, 100278, 9906, 100279, 9906, 100257]
    assert ids("combined") == ids("completions") + ids("qa") + ids("chat")
    assert manifest["splits"]["combined"]["derived"]
    assert manifest["tokenizer"]["vocab_size"] == 100_331
    assert any("prompts will be trained on" in notice for notice in manifest["notices"])


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_c_loads_through_grain_and_holds_the_reference_stream(tmp_path, compression):
    import grain
    from array_record.python.array_record_module import ArrayRecordReader

    options = {"seq_len": 64, "shard_tokens": "4K", "max_tokens": "10K", "compression": compression}
    tokenmill.build(
        str(EXAMPLES / "web/*.parquet"), tmp_path, tokenizer="gemma4", format="arrayrecord", **options
    )
    encode, expected = reference_encoder("gemma4"), []
    for text in pq.read_table(EXAMPLES / "web")["text"].to_pylist():
        if len(expected) + len(encode(text)) + 1 > 10_000:
            break
        expected += [*encode(text), 1]

    shards = sorted(map(str, tmp_path.glob("*.arrayrecord")))
    assert [shard[-23:] for shard in shards] == [f"shard_0000{number}.arrayrecord" for number in range(3)]
    readers = [ArrayRecordReader(shard) for shard in shards]
    rows = [np.frombuffer(record, "<i4").tolist() for reader in readers for record in reader.read_all()]
    assert {len(row) for row in rows} == {65}
    assert joined(rows) == expected[: len(expected) // 65 * 65]
    assert "group_size:1," in readers[0].writer_options_string()
    assert (compression or "uncompressed") in readers[0].writer_options_string()
    source = grain.MapDataset.source(grain.sources.ArrayRecordDataSource(shards))
    assert [row.tolist() for row in source.map(lambda record: np.frombuffer(record, "<i4"))] == rows


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"format": "forager", "seq_len": 32, "shuffle": True, "split_ratios": "train=0.8,val=0.2"},
        {"format": "arrayrecord", "seq_len": 32, "max_tokens": 9000, "dedup": True, "shard_tokens": 2000},
    ],
)
def test_the_output_is_identical_on_any_number_of_workers(tmp_path, tiny_units, options):
    source = write_jsonl(tmp_path / "in.jsonl", make_texts(400))
    for workers in (1, 2, 5):
        tokenmill.build(source, tmp_path / str(workers), tokenizer=gpt2(), workers=workers, **options)
    assert contents(tmp_path / "1") == contents(tmp_path / "2") == contents(tmp_path / "5")


def test_the_fingerprint_follows_the_content_and_not_its_container(tmp_path, tiny_units):
    import zstandard

    texts = make_texts(300)
    plain = write_jsonl(tmp_path / "in.jsonl", texts)
    (tmp_path / "in.jsonl.zst").write_bytes(zstandard.compress(plain.read_bytes()))
    pq.write_table(pa.table({"text": texts}), tmp_path / "in.parquet", row_group_size=50)

    def fingerprint(source, **options):
        return tokenmill.build(source, tmp_path / "out", tokenizer=gpt2(), force=True, **options)[
            "fingerprint"
        ]

    expected = fingerprint(plain)
    assert fingerprint(tmp_path / "in.jsonl.zst") == expected
    assert fingerprint(tmp_path / "in.parquet", shard_tokens=1000) == expected
    assert fingerprint(iter(texts), dtype="uint32", engine="reference") == expected
    others = [
        fingerprint(iter(texts[::-1])),
        fingerprint(plain, eod="none"),
        fingerprint(iter([*texts[:-1], "x"])),
    ]
    others += [fingerprint(plain, format="raw", seq_len=length) for length in (1, 2)]
    assert len({expected, *others}) == 6


def test_the_manifest_holds_no_path_of_the_machine(tmp_path):
    source = write_jsonl(tmp_path / "deep" / "in.jsonl", make_texts(5))
    manifest = tokenmill.build(source, tmp_path / "out", tokenizer=gpt2(), work_dir=tmp_path / "work")
    published = (tmp_path / "out/tokenmill.json").read_text()
    assert json.loads(published) == dict(manifest)
    for text in (published, (tmp_path / "out/README.md").read_text()):
        assert tmp_path.name not in text
        assert gpt2() not in text
    assert not list((tmp_path / "work").iterdir())
