import json
import re
from itertools import pairwise

import numpy as np
import pytest
from rich.text import Text
from support.inspection import (
    EOD,
    LAYOUTS,
    TOKENIZER,
    build,
    editing_manifest,
    make_foreign,
    overwrite,
    run,
    texts,
)

import tokenmill

HOSTILE = "a\x1b[31m\x1b]0;title\x07 [bold red]b[/] :smile: \r\x9b\u202e c\n== train row 9"


def shown_text(out):
    return "".join(line[2:] for line in out.split("\n") if line.startswith("| "))


def shown_ids(out):
    return [[int(id) for id in shown_text(part).split()] for part in re.split("(?m)^== ", out)[1:]]


def test_a_document_is_shown_with_its_source_and_token_edges(tmp_path):
    result = run("show", build(tmp_path, ["first", "", "Hello world"]), 1)
    assert result.out.splitlines()[:4] == [
        "== train document 1: 3 tokens",
        "-- document 1, from train.jsonl:3",
        "| Hello world<|endoftext|>",
        "  ^----^-----C============",
    ]


def test_the_untrained_part_is_marked_without_colour(built):
    text, marks = run("show", built("native-chat")).out.splitlines()[2:4]
    assert text == "| <|user|>What is 0 and 1?<|assistant|>It is 1.<|endoftext|>"
    assert marks == "  c.......x...x..xxx...xxxc............^-^--^^^C============"


def test_colour_tells_the_same_things_apart(built, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm-256color")
    line = Text.from_ansi(run("show", built("native-chat")).out.splitlines()[2])
    styles = {line.plain[span.start : span.end]: str(span.style) for span in line.spans}
    kinds = ["<|user|>", "What", "It", "<|endoftext|>"]
    assert len({styles[text] for text in kinds}) == 4
    assert all(one.style != other.style for one, other in pairwise(line.spans))
    monkeypatch.setenv("NO_COLOR", "1")
    assert "\x1b" not in run("show", built("native-chat")).out


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ids_are_those_that_a_trainer_gets(built, layout):
    dataset = tokenmill.open(built(layout), "val")
    indices = [0, 1, len(dataset) - 1]
    result = run("show", built(layout), *indices, "--split", "val", "--ids")
    padding = [int(count or 0) for count in re.findall(r"(?m)^== .*?(?:then (\d+) of padding)?$", result.out)]
    assert shown_ids(result.out) == [
        row[: len(row) - pad].tolist() for row, pad in zip(dataset.take(indices), padding, strict=True)
    ]
    past_the_end = run("show", built(layout), len(dataset), "--split", "val")
    assert past_the_end.status == 1
    assert f"it has {len(dataset)}," in past_the_end.err


@pytest.mark.parametrize("layout", ["native", "raw"])
def test_seq_len_cuts_rows_and_shows_where_documents_are_cut(built, layout):
    result = run("show", built(layout), 1, "--seq-len", 20, "--ids")
    assert shown_ids(result.out) == [tokenmill.open(built(layout), seq_len=20)[1].tolist()]
    assert "-- the rest of " in result.out
    assert "-- the document is cut here" in result.out


def test_characters_of_several_tokens_stay_whole(tmp_path):
    dataset = build(tmp_path, ["🦜 鸚鵡 é"])
    assert shown_text(run("show", dataset).out) == "🦜 鸚鵡 é<|endoftext|>"
    cut = run("show", dataset, "--limit", 1).out
    assert shown_text(cut) == "\\xf0\\x9f"
    assert "more tokens" in cut


@pytest.mark.parametrize("colour", [False, True])
def test_text_is_never_escapes_or_markup(tmp_path, monkeypatch, colour):
    monkeypatch.setenv("FORCE_COLOR" if colour else "NO_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm-256color")
    monkeypatch.setenv("COLUMNS", "200")
    out = run("show", build(tmp_path, [HOSTILE])).out
    out = re.sub(r"\x1b\[(0|[\d;]*38;5;[\d;]+)m", "", out)
    assert not re.search("[\x1b\x07\r\x9b\u202e]", out)
    assert "a\\x1b[31m\\x1b]0;title\\x07 [bold red]b[/] :smile: \\r\\x9b\\u202e c↵\n" in out
    assert len(re.findall("(?m)^==", out)) == 1


def test_foreign_tokens_are_ids_until_a_tokenizer_is_given(tmp_path):
    np.array([9906, 1917, EOD, 9906, 999_999, EOD], "<u4").tofile(file := tmp_path / "a.bin")
    bare = run("show", file, "--source-dtype", "uint32")
    assert shown_ids(bare.out) == [[9906, 1917, EOD, 9906, 999_999, EOD]]
    assert "--tokenizer" in bare.warnings[0]
    told = run("show", file, 1, "--source-dtype", "uint32", "--source-eod", EOD, "--tokenizer", TOKENIZER)
    assert shown_text(told.out) == "Hello<unknown id 999999><|endoftext|>"


def test_another_tokenizer_is_refused(built):
    result = run("show", built("native"), "--tokenizer", "qwen3")
    assert result.status == 1
    assert "not the one that this dataset was made with" in result.err


@pytest.mark.parametrize("name", ["./gone", "qwen3", "memory://bucket/tokenizer.json"])
def test_a_named_tokenizer_that_will_not_do_leaves_the_ids(copy_of, name):
    with editing_manifest(dataset := copy_of("native")) as manifest:
        manifest["tokenizer"] |= {"name": name, "content_hash": "not in the cache"}
    result = run("show", dataset)
    assert shown_ids(result.out) == [tokenmill.open(dataset)[0].tolist()]
    assert "--tokenizer" in result.warnings[0]
    assert texts([0])[0] in run("show", dataset, "--tokenizer", TOKENIZER).out


def save_run(data, file, steps):
    """The global batches of two ranks."""
    loaders = [tokenmill.Loader(data, batch_size=2, seed=3, rank=rank, world_size=2) for rank in range(2)]
    ranks = [
        [batch["input_ids"].tolist() for _, batch in zip(range(steps), loader, strict=False)]
        for loader in loaders
    ]
    file.write_text(json.dumps(loaders[0].state_dict()))
    return [first + second for first, second in zip(*ranks, strict=True)]


@pytest.mark.parametrize("is_foreign", [False, True])
def test_step_shows_what_each_rank_saw(copy_of, tmp_path, is_foreign):
    dataset = make_foreign(copy_of("megatron")) if is_foreign else copy_of("megatron")
    batches = save_run(tokenmill.open(dataset, "val", seq_len=8), state := tmp_path / "state.json", 9)
    for step in (0, 8):
        result = run("show", dataset, "--step", step, "--state", state, "--ids")
        assert [row[:8] for row in shown_ids(result.out)] == batches[step]
    one = run("show", dataset, 3, "--step", 8, "--state", state, "--ids").out
    assert one.startswith("== step 8, rank 1, batch row 3, val row ")
    assert [row[:8] for row in shown_ids(one)] == batches[8][3:]


def test_step_of_a_mixture_shows_this_datasets_rows_and_names_the_others(built, tmp_path):
    sources = {name: (tokenmill.open(built(name), seq_len=8), 1) for name in ("native", "native-chat")}
    batch = save_run(tokenmill.Mixture(sources), state := tmp_path / "state.json", 3)[2]
    shown = [
        shown_ids((result := run("show", built(name), "--step", 2, "--state", state, "--ids")).out)
        for name in sources
    ]
    assert [(one or other)[:8] for one, other in zip(*shown, strict=True)] == batch
    assert result.out.count("source native, row") == 2


def test_step_refuses_other_data_and_bad_states(built, tmp_path):
    save_run(tokenmill.open(built("native"), seq_len=8), state := tmp_path / "state.json", 1)
    assert "did not train on" in run("show", built("native-chat"), "--step", 0, "--state", state).err
    assert run("show", built("native"), "--step", 0).status == 2
    for content in ("{", "[]", "{}", "3"):
        state.write_text(content)
        assert run("show", built("native"), "--step", 0, "--state", state).status == 1


def test_a_damaged_index_is_an_error(copy_of):
    overwrite((dataset := copy_of("native")) / "train/shard_00000.docs", 0, np.int64(1 << 40).tobytes())
    for command in (["show", dataset, 1], ["report", dataset, "-o", dataset / "report.html"]):
        assert "is damaged. Run `tokenmill verify`" in run(*command).err
