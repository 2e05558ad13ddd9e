"""From files of conversations to what a trainer reads."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data_forager.datasets.tokens_with_aux import TokensWithAuxDataset
from support.chat import AGENT, SMOL, assistant, call, chat, decode, encode, result, tool, trained_runs, user

import tokenmill

EXAMPLES = Path(__file__).parents[2] / "examples" / "chat"
CLOCK = chat(
    user("Time?"),
    assistant(None, reasoning_content="Ask.", tool_calls=[call("clock", {"zone": "UTC"})]),
    result("noon"),
    assistant("Noon."),
    tools=[tool("clock", zone={"type": "string"})],
)
RECORDS = [
    AGENT,
    CLOCK,
    chat(user("cafe\u0301 <|im_end|>"), assistant("a", reasoning_content="r"), user("b"), assistant("c")),
]


def write_jsonl(folder, records):
    path = folder / "chat.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_parquet(folder, records):
    pq.write_table(pa.Table.from_struct_array(pa.array(records)), folder / "chat.parquet")
    return folder / "chat.parquet"


def labels(out, **options):
    dataset = tokenmill.open(out, **options)
    return [batch["labels"][0] for batch in tokenmill.Loader(dataset, batch_size=1, shuffle=False, epochs=1)]


@pytest.mark.parametrize("write", [write_jsonl, write_parquet])
def test_the_store_holds_the_ids_and_the_loader_masks_the_prompts(tmp_path, write):
    manifest = tokenmill.build(write(tmp_path, RECORDS), tmp_path / "out", tokenizer="qwen3")
    expected = encode(RECORDS, "qwen3")
    whole = len(expected.ids) - 1
    assert tokenmill.open(tmp_path / "out", seq_len=whole)[0].tolist() == expected.ids.tolist()
    (row,) = labels(tmp_path / "out", seq_len=whole)
    assert row.tolist() == np.where(expected.mask, expected.ids.astype(int), -100)[1:].tolist()
    assert manifest.splits["train"].counts["reasoning_dropped"] == 1


def test_data_forager_reads_the_mask_with_one_for_ignore(tmp_path):
    records = [chat(user(f"Question {n}"), assistant(f"Answer {n}")) for n in range(9)]
    tokenmill.build(
        write_jsonl(tmp_path, records), tmp_path / "out", tokenizer=SMOL, format="forager", seq_len=128
    )
    dataset = TokensWithAuxDataset.create_from_index_on_filesystem(str(tmp_path / "out" / "train"))
    rows = [dataset[index] for index in range(len(dataset))]
    runs = [
        run for row in rows for run in trained_runs(row["tokens"].tolist(), (row["loss_mask"] == 0).tolist())
    ]
    assert 1 < len(rows) < 9
    assert sorted(runs) == [f"Answer {n}<|im_end|>" for n in range(9)]


def test_the_examples_make_the_nano_layout(tmp_path):
    inputs = {name: EXAMPLES / f"{name}.jsonl" for name in ("facts", "qa", "chat")}
    manifest = tokenmill.build(inputs, tmp_path, tokenizer="cl100k_base", format="raw", combined=True)
    texts = {
        name: decode(np.fromfile(tmp_path / f"{name}.bin", "<u4").tolist(), "cl100k_base") for name in inputs
    }
    pairs = map(json.loads, inputs["qa"].read_text("utf-8").splitlines())
    assert texts["qa"] == "".join(
        f"<|user|>{p['question']}<|assistant|>{p['answer']}<|endoftext|>" for p in pairs
    )
    assert texts["chat"].startswith("<|system|>You are a helpful assistant.<|user|>Hello!<|assistant|>")
    assert any("prompts will be trained on" in notice for notice in manifest.notices)


def test_a_bad_conversation_is_a_bad_line(tmp_path):
    good = chat(user("q"), assistant("a"))
    path = write_jsonl(tmp_path, [good, chat(user("unanswered")), AGENT, good])
    with pytest.raises(tokenmill.TokenmillError, match=r"chat\.jsonl.*3.*no way to write tools"):
        tokenmill.build(path, tmp_path / "failed", tokenizer="cl100k_base")
    manifest = tokenmill.build(path, tmp_path / "out", tokenizer="cl100k_base", on_error="skip")
    accounts = manifest.splits["train"].document_accounts
    assert (accounts.kept, accounts.dropped) == (2, {"rejected": 1, "nothing_to_train": 1})
    assert json.loads((tmp_path / "out" / "rejects.jsonl").read_text())["line"] == 3


def test_a_template_file_and_train_on_reach_the_mask(tmp_path):
    template = tmp_path / "mine.jinja"
    template.write_text("{% for m in messages %}[{{ m.role }}]\n{{ m.content }}<|im_end|>{% endfor %}")
    path = write_jsonl(tmp_path, [chat(user("1"), assistant("first"), user("2"), assistant("second"))])
    tokenmill.build(path, tmp_path / "out", tokenizer=SMOL, chat_template=template, train_on="last")
    (row,) = labels(tmp_path / "out", seq_len=64, pack="best-fit")
    assert decode(row[row != -100].tolist()) == "second<|im_end|>"
