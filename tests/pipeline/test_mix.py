"""`tokenmill mix`: the plan of a run, and its rows on disk."""

import json
import re
import shlex
from itertools import islice

import numpy as np
import pytest
from support.pipeline import contents, data_files, gpt2, make_chats, make_texts, run, stream

import tokenmill
from tokenmill import Loader, Mixture, TokenmillError
from tokenmill.formats import FORMATS
from tokenmill.pipeline import checkpoint

pytestmark = pytest.mark.usefixtures("tiny_units")
FILE = """seq_len: 64
sources:
  web: {path: text, split: web_train, weight: 0.7}
  code: {path: text, split: code_train, weight: 0.3, max_epochs: 2}
phases:
  6.4K: {web: 0.4, code: 0.6}
"""
ROWS = 300


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mix")
    sizes = {"web_train": 400, "web_val": 20, "code_train": 80, "code_val": 10}
    texts = {name: iter(make_texts(size, size)) for name, size in sizes.items()}
    tokenmill.build(texts, folder / "text", tokenizer=gpt2())
    tokenmill.build(iter(make_chats(80)), folder / "chat", tokenizer=gpt2(), chat_template="chatml")
    (folder / "mixture.yaml").write_text(FILE)
    return folder


@pytest.fixture
def file(folder):
    return folder / "mixture.yaml"


def delivered(data, **options):
    batches = list(islice(Loader(data, 10, **{"extras": ["position_ids"]} | options), ROWS // 10))
    return {key: np.concatenate([batch[key] for batch in batches]).tolist() for key in batches[0]}


def test_the_plan_counts_what_the_loader_gives(file):
    plan, mixture = tokenmill.mix(file, tokens="64K"), Mixture.from_file(file)
    code = 2 * len(mixture.datasets["code"]) * 64
    assert {name: own["tokens"] for name, own in plan["sources"].items()} == {
        "web": 64_000 - code,
        "code": code,
    }
    assert [(phase["start"], phase["stop"]) for phase in plan["phases"]] == [(0, 6400), (6400, 64_000)]
    assert plan["phases"][0]["sources"]["web"]["share"] == 0.7 and plan["sources"]["code"]["epochs"] == 2
    assert plan["warnings"] == []


@pytest.mark.slow
def test_the_command_prints_the_plan_and_warns(file):
    done = run("mix", file, "--tokens", "1M")
    assert re.search(r"from 0 .*\n *web +70.0% +4,480 ", done.stdout) and "from 6,400" in done.stdout
    assert re.search(r"'web' is read [\d.]+ times", done.stderr)
    assert json.loads(run("mix", file, "--tokens", "1M", "--json").stdout) == tokenmill.mix(
        file, tokens=10**6
    )


def test_a_budget_that_cannot_be_filled_gives_what_there_is(folder, tmp_path):
    code = tokenmill.open(folder / "text", "code_train", 64)
    mixture = Mixture({"code": (code, 1)}, max_epochs={"code": 2}, phases={"1M": {"code": 1}})
    manifest = tokenmill.mix(mixture, tmp_path, tokens="2M", format="forager")
    assert manifest.splits["train"].rows == 2 * len(code)
    assert re.search("cannot be filled.*never reached", " ".join(manifest.notices))


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_holds_the_loaders_rows_in_order(file, tmp_path, format):
    manifest = tokenmill.mix(file, tmp_path, tokens=ROWS * 64, seed=7, format=format, shard_tokens=6500)
    assert manifest.splits["train"].token_accounts.kept == ROWS * (manifest.row_len or 65)
    expected = delivered(Mixture.from_file(file), seed=7)
    written = delivered(tokenmill.open(tmp_path, seq_len=64), shuffle=False)
    assert written["input_ids"] == expected["input_ids"]
    if manifest.row_len != 64:
        assert written["labels"] == expected["labels"]
    if format != "llmc":  # whose readers take the separator for a document's first token
        assert written["position_ids"] == expected["position_ids"]
    assert len(tokenmill.open(tmp_path, seq_len=64)) == ROWS


@pytest.mark.parametrize("format", ["native", "forager", "datatrove", "parquet", "olmo"])
@pytest.mark.parametrize("pack", ["concat", "best-fit"])
def test_masks_and_padding_are_those_of_the_loader(folder, tmp_path, format, pack):
    width = {"row_len": 513} if FORMATS[format].rows != "never" else {}
    chat = tokenmill.open(folder / "chat", seq_len=512, pack="best-fit", overlong="truncate")
    mixture = Mixture(
        {"chat": (chat, 1), "web": (tokenmill.open(folder / "text", "web_train", 512, pack=pack), 1)}
    )
    tokenmill.mix(mixture, tmp_path, tokens=ROWS * 512, format=format, **width)
    written, expected = delivered(tokenmill.open(tmp_path, seq_len=512), shuffle=False), delivered(mixture)
    assert (written["input_ids"], written["labels"]) == (expected["input_ids"], expected["labels"])
    is_trained = np.array(expected["labels"]) != -100
    assert np.equal(written["position_ids"], expected["position_ids"])[is_trained].all()


def test_a_format_without_masks_refuses_conversations(folder, tmp_path):
    mixture = Mixture({"chat": (tokenmill.open(folder / "chat", seq_len=64), 1)})
    with pytest.raises(TokenmillError, match="mask"):
        tokenmill.mix(mixture, tmp_path, tokens="9K", trainer="nanogpt")


@pytest.mark.parametrize("trainer", ["llmc", "nanogpt"])
def test_a_trainer_that_cuts_a_stream_gets_the_same_rows_and_a_validation_split(file, tmp_path, trainer):
    manifest = tokenmill.mix(file, tmp_path, tokens=ROWS * 64, trainer=trainer)
    assert np.reshape(stream(tmp_path), (-1, 64)).tolist() == delivered(Mixture.from_file(file))["input_ids"]
    held_out = [tokenmill.open(file.parent / "text", name, 64) for name in ("web_val", "code_val")]
    rows = sorted(row[:64].tolist() for dataset in held_out for row in dataset)
    assert sorted(np.reshape(stream(tmp_path, "val"), (-1, 64)).tolist()) == rows
    assert manifest.dtype == "uint16"


def test_it_resumes_to_the_same_bytes_and_notices_another_plan(file, tmp_path, monkeypatch):
    options = {"tokens": "40K", "format": "raw", "workers": 1}
    written, write = [], checkpoint.write_record
    monkeypatch.setattr(checkpoint, "write_record", lambda *record: written.append(write(*record)))
    tokenmill.mix(file, tmp_path / "whole", **options)
    total = len(written)

    def fail_halfway(*record):
        if len(written) >= total + total // 2:
            raise KeyboardInterrupt
        written.append(write(*record))

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoint, "write_record", fail_halfway)
        tokenmill.mix(file, tmp_path / "out", **options)
    tokenmill.mix(file, tmp_path / "out", **options)
    assert len(written) == 2 * total > 10
    assert data_files(contents(tmp_path / "out")) == data_files(contents(tmp_path / "whole"))
    for change in ({"seed": 1}, {"tokens": "41K"}):
        with pytest.raises(TokenmillError, match="force"):
            tokenmill.mix(file, tmp_path / "out", **options | change)


@pytest.mark.slow
def test_the_card_lists_the_sources_and_makes_the_data_again(file, tmp_path):
    assert run("mix", file, "--tokens", "9K", "--seed", 3, "-o", tmp_path / "out").returncode == 0
    assert run("verify", tmp_path / "out").returncode == 0
    card = (tmp_path / "out/README.md").read_text()
    assert re.search(r"## Sources.*\| `web` \|.*\| `code` \|", card, re.S) and str(file.parent) not in card
    recipe, line = re.search(r"mixture.yaml`:\s+```yaml\n(.*?)```\s+```sh\n(.*?)```", card, re.S).groups()
    (tmp_path / "text").symlink_to(file.parent / "text")
    (tmp_path / "mixture.yaml").write_text(recipe)
    assert run(*shlex.split(line)[1:], cwd=tmp_path).returncode == 0
    assert data_files(contents(tmp_path / "OUT")) == data_files(contents(tmp_path / "out"))


def test_a_damaged_source_is_not_passed_on_and_no_source_is_overwritten(folder, tmp_path):
    tokenmill.convert(folder / "chat", source := tmp_path / "copy")
    shard = next(source.rglob("*.tokens"))
    shard.write_bytes(shard.read_bytes()[::-1])
    mixture = Mixture({"chat": (tokenmill.open(source, seq_len=64), 1)})
    with pytest.raises(TokenmillError, match=shard.name):
        tokenmill.mix(mixture, tmp_path / "out", tokens="9K")
    with pytest.raises(TokenmillError, match="is being read"):
        tokenmill.mix(mixture, source, tokens="9K", force=True)
