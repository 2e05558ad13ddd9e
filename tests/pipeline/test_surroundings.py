"""Builds whose input is tied to a thread, falls silent, or lies among the build's own files."""

import signal
import sqlite3
import subprocess

import pytest
from support.pipeline import (
    command,
    contents,
    documents,
    gpt2,
    make_texts,
    reference_documents,
    stream,
    write_jsonl,
)

import tokenmill
from tokenmill import TokenmillError

pytestmark = pytest.mark.usefixtures("tiny_units")


def test_an_iterable_is_read_on_the_thread_that_made_it(tmp_path):
    texts, database = make_texts(500), sqlite3.connect(":memory:")
    database.execute("create table pages (text)")
    database.executemany("insert into pages values (?)", zip(texts))
    rows = (text for (text,) in database.execute("select text from pages order by rowid"))
    tokenmill.build(rows, tmp_path, tokenizer=gpt2(), workers=2)
    database.close()
    assert documents(tmp_path) == reference_documents(texts)


# Says when the command has had all its input, and is about to wait for more.
SILENCE = """
import tokenmill.sources.discover as finding
real = finding._pipe_blocks
def blocks(path):
    yield from [b'{"text": "one"}\\n' * 1000] * 40
    print("silent", flush=True)
    yield from real(path)
finding._pipe_blocks = blocks
"""


def test_ctrl_c_ends_a_build_whose_standard_input_is_silent(tmp_path):
    arguments = command("build", "-", "-o", tmp_path, "--tokenizer", gpt2(), before=SILENCE)
    with subprocess.Popen(arguments, stdin=-1, stdout=-1, stderr=-1, text=True) as process:
        assert process.stdout.readline() == "silent\n"
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
        assert "Traceback" not in process.stderr.read()
    assert list(tmp_path.glob(".tokenmill-work/units-*/*.json"))


@pytest.mark.parametrize(
    ("inputs", "out", "options"),
    [
        ("corpus", "corpus", {}),
        ("corpus/**/*.jsonl", "corpus", {}),
        ("corpus", "corpus/out", {}),
        ("corpus/data", "corpus", {"format": "parquet"}),
        ("corpus", "out", {"work_dir": "corpus/work"}),
        ("corpus", "out", {"work_dir": "corpus", "format": "raw", "keep_store": "corpus"}),
    ],
)
def test_a_build_never_reads_what_it_wrote(tmp_path, monkeypatch, inputs, out, options):
    monkeypatch.chdir(tmp_path)
    texts = make_texts(100)
    source = write_jsonl(tmp_path / "corpus/data/in.jsonl", [*texts, b"bad"])
    with pytest.raises(TokenmillError, match="line 101"):
        tokenmill.build(inputs, out, tokenizer=gpt2(), **options)
    options = options | {"tokenizer": gpt2(), "on_error": "skip"}
    tokenmill.build(inputs, out, **options)
    finished = contents(tmp_path)
    for force in (False, True):
        manifest = tokenmill.build(inputs, out, force=force, **options)
        assert [item.name for item in manifest.inputs] == [source.name]
        assert contents(tmp_path) == finished
    assert stream(out) == [token for document in reference_documents(texts) for token in document]


def test_another_builds_unfinished_folder_is_no_input(tmp_path):
    write_jsonl(tmp_path / "corpus/in.jsonl", ["one"])
    write_jsonl(tmp_path / "corpus/other/rejects.jsonl", [{"file": "a", "line": 1, "reason": "bad"}])
    (tmp_path / "corpus/other/tokenmill.incomplete").write_text("{}")
    tokenmill.build(tmp_path / "corpus", tmp_path / "out", tokenizer=gpt2())
    assert documents(tmp_path / "out") == reference_documents(["one"])


def test_a_new_input_is_not_called_a_change_of_order(tmp_path):
    first, second = (write_jsonl(tmp_path / name, ["one"]) for name in ("a.jsonl", "b.jsonl"))
    tokenmill.build(first, tmp_path / "out", tokenizer=gpt2())
    with pytest.raises(TokenmillError, match=r"dataset, and the input b\.jsonl is new\. "):
        tokenmill.build([first, second], tmp_path / "out", tokenizer=gpt2())
