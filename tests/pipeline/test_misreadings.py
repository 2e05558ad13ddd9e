"""Input and options that could be taken for something else."""

import json
from unittest import mock

import numpy as np
import pytest
from support.inspection import run
from support.pipeline import documents, gpt2, make_texts, reference_documents, write_jsonl

import tokenmill
from tokenmill import TokenmillError
from tokenmill.sources.readers import jsonl


@pytest.mark.parametrize("name", ["Old Mill Co.", "the mill by the river in the old town", "水車。"])
def test_on_the_command_line_an_argument_is_a_path(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    for argument in (name, f"train={name}"):
        missing = run("build", argument, "-o", "out", "--tokenizer", gpt2())
        assert missing.status == 1
        assert "no such file" in missing.err
        assert "Python" not in missing.err
    write_jsonl(tmp_path / name / "a.jsonl", ["flour"])
    assert run("build", f"train={name}", "-o", "out", "--tokenizer", gpt2()).status == 0
    tokenmill.build([f"train={name}"], "python", tokenizer=gpt2())
    assert documents("out") == documents("python") == reference_documents(["flour"])


@pytest.mark.parametrize("format", ["raw", "llmc"])
def test_a_bos_that_is_also_the_separator_makes_no_documents(tmp_path, format):
    texts = make_texts(200)
    for name in ("native", format):
        tokenmill.build(iter(texts), tmp_path / name, tokenizer=gpt2(), bos=True, format=name)
    found, expected = (tokenmill.open(tmp_path / name).documents for name in (format, "native"))
    assert list(map(len, found)) == list(map(len, expected))
    positions = [
        tokenmill.Loader(tokenmill.open(tmp_path / name, seq_len=6), 500, extras=["position_ids"]).batch(0)
        for name in (format, "native")
    ]
    assert np.array_equal(*(batch["position_ids"] for batch in positions))
    assert "it has 200," in run("show", tmp_path / format, 200).err
    assert tokenmill.convert(tmp_path / format, tmp_path / "back").splits["train"].documents == 200


@pytest.mark.parametrize(
    ("paths", "names"),
    [
        (["home/alice/a.jsonl", "data/web/b.jsonl"], ["a.jsonl", "b.jsonl"]),
        (["home/alice/a.jsonl", "home/bob/x/a.jsonl"], ["a.jsonl", "2/a.jsonl"]),
        (["u/alice/x/a.jsonl", "u/alice/y/a.jsonl", "b.jsonl"], ["x/a.jsonl", "y/a.jsonl", "b.jsonl"]),
        (["home/alice/x/a.jsonl", "home/alice/y/z/a.jsonl"], ["x/a.jsonl", "y/z/a.jsonl"]),
    ],
)
def test_no_home_folder_reaches_the_manifest_or_the_card(tmp_path, monkeypatch, paths, names):
    tokenizer, inputs = gpt2(), [write_jsonl(tmp_path / path, [path[-7:]]) for path in paths]
    monkeypatch.setenv("HOME", str(tmp_path / "u/alice"))
    manifest = tokenmill.build(inputs, tmp_path / "out", tokenizer=tokenizer)
    assert [item.name for item in manifest.inputs] == names
    assert "alice" not in json.dumps(dict(manifest)) + (tmp_path / "out/README.md").read_text()


def test_a_dangling_link_is_called_one(tmp_path):
    write_jsonl(tmp_path / "in/a.jsonl", ["flour"])
    (tmp_path / "in/b.jsonl").symlink_to("gone")
    for source in ("in", "in/*.jsonl", "in/b.jsonl"):
        with pytest.raises(TokenmillError, match=r"b\.jsonl: it is a link to a file that does not exist"):
            tokenmill.build(tmp_path / source, tmp_path / "out", tokenizer=gpt2())


def test_an_empty_split_blames_the_option_that_emptied_it(tmp_path):
    options = {"tokenizer": gpt2(), "split_ratios": "train=0.999999,val=0.000001"}
    for number, budget in enumerate([None, 100]):
        manifest = tokenmill.build(iter(make_texts(20)), tmp_path / str(number), max_tokens=budget, **options)
        assert manifest.notices == [
            "The split 'val' is empty: --split-ratios gave it no document. Raise its share, or add input."
        ]
    with pytest.raises(TokenmillError, match="larger than --max-tokens"):
        tokenmill.build(iter(["a b c"]), tmp_path / "budget", tokenizer=gpt2(), max_tokens=2)


def test_a_shuffled_budget_says_what_it_never_read(tmp_path):
    for number in range(4):
        write_jsonl(tmp_path / f"in/{number}.jsonl", make_texts(20, number))
    options = {"tokenizer": gpt2(), "shuffle": True}
    (notice,) = tokenmill.build(tmp_path / "in", tmp_path / "part", max_tokens=200, **options).notices
    assert "never read" in notice
    assert "3 of its 4 files" in notice
    assert not tokenmill.build(tmp_path / "in", tmp_path / "all", max_tokens="1M", **options).notices


@pytest.mark.parametrize("policy", ["skip", "fail"])
def test_too_many_bad_lines_stop_the_build_at_once(tmp_path, monkeypatch, policy):
    source = write_jsonl(tmp_path / "in.jsonl", ["flour"] * 300 + [b'{"text": bad}'] * 50_000)
    monkeypatch.setattr(jsonl, "_parse_alone", parse := mock.Mock(wraps=jsonl._parse_alone))
    with pytest.raises(TokenmillError, match="line 311" if policy == "skip" else "line 301"):
        tokenmill.build(source, tmp_path / "out", tokenizer=gpt2(), on_error=policy, max_rejects=10)
    assert parse.call_count < 2000


def test_many_bad_lines_keep_their_numbers(tmp_path):
    source = write_jsonl(tmp_path / "in.jsonl", ["flour", b'{"text": bad}'] * 2500)
    manifest = tokenmill.build(source, tmp_path / "out", tokenizer=gpt2(), on_error="skip")
    rejects = map(json.loads, (tmp_path / "out/rejects.jsonl").read_text().splitlines())
    assert [reject["line"] for reject in rejects] == list(range(2, 5001, 2))
    assert manifest.splits["train"].documents == 2500
