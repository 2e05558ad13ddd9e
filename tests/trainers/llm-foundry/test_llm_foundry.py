import numpy as np
import pytest
import yaml
from llmfoundry.data import build_dataloader
from streaming import MDSWriter, StreamingDataset
from streaming.base.util import clean_stale_shared_memory
from transformers import AutoTokenizer


@pytest.fixture(autouse=True)
def no_stale_memory():
    clean_stale_shared_memory()


def batches(built):
    config = yaml.safe_load(built.lines)["train_loader"] | {"num_workers": 0, "persistent_workers": False}
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2", pad_token="<|endoftext|>")
    return build_dataloader(config | {"prefetch_factor": None}, tokenizer, 1).dataloader


def test_the_printed_config_gives_every_row_of_many_shards(build):
    built = build("--trainer", "llm-foundry", "--seq-len", 32, "--shard-tokens", 3000)
    assert sorted(batch["input_ids"][0].tolist() for batch in batches(built)) == sorted(built.rows(32))


def test_every_turn_of_a_conversation_is_trained(build):
    built = build("--trainer", "llm-foundry", "--seq-len", 512, "--shard-tokens", 1000, chats=True)
    found = [
        (
            batch["input_ids"][batch["attention_mask"] == 1].tolist(),
            batch["labels"][batch["labels"] >= 0].tolist(),
        )
        for batch in batches(built)
    ]
    # Its collator ends each sample with an EOS that it trains, in place of what follows the last response.
    eos = [50256]
    assert sorted(trained for _, trained in found) == sorted(trained + eos for _, trained in built.trained())
    assert sorted(ids[:-1] for ids, _ in found) == sorted(ids[:-2] for ids, _ in built.trained())


@pytest.mark.parametrize("options", [(), ("--seq-len", 32)])
def test_the_card_reads_and_the_hashes_hold(build, options):
    built = build("--format", "mds", *options)
    assert (ids := built.card_ids()) == built.columns()["tokens"][: len(ids)]
    copy = StreamingDataset(
        remote=str(built.path / "val"), local="copy", batch_size=1, validate_hash="xxh3_64"
    )
    assert len(list(copy)) == len(built.rows(32, "val") if options else built.columns("val")["ends"])


@pytest.mark.parametrize("compression", [None, "zstd"])
@pytest.mark.parametrize("encoding", ["ndarray", "ndarray:int32", "ndarray:int32:8"])
def test_tokenmill_reads_what_streaming_wrote(foreign, encoding, compression):
    rows = np.arange(400, dtype=np.int32).reshape(-1, 8)
    options = {"columns": {"tokens": encoding}, "compression": compression, "size_limit": 1000}
    with MDSWriter(out=str(foreign.path / "train"), **options) as writer:
        for row in rows:
            writer.write({"tokens": row})
    assert foreign.rows(8) == rows.tolist()
