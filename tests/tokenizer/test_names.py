"""Finding a tokenizer by its name, and what is said when that fails."""

import dataclasses
import http.server
import json
import os
import pickle
import shutil
import subprocess
import sys
import threading

import pytest
import transformers
from support.tokenizer import GPT2, SMOLLM2, save_tokenizer, small_definition

from tokenmill.errors import TokenmillError
from tokenmill.tokenizer import load, reference


def test_a_folder_and_its_file_are_one_tokenizer(tmp_path, monkeypatch):
    folder = tmp_path / "models" / "mine"
    tokenizer = save_tokenizer(folder, small_definition("<a>", "<b>"), eos_token="<b>")
    assert (tokenizer.name, tokenizer.eos, tokenizer.bundled) == ("./mine", 1001, None)
    assert load(str(folder / "tokenizer.json")) == tokenizer
    assert pickle.loads(pickle.dumps(tokenizer)) == tokenizer
    monkeypatch.chdir(tmp_path)
    assert load("models/mine").name == "./models/mine"
    shutil.copy(folder / "tokenizer.json", folder / "other.json")
    assert load("models/mine/other.json").eos is None


def test_a_folder_takes_a_bundled_name_only_if_it_holds_a_tokenizer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "llama2").mkdir()
    assert load("llama2").bundled == load("Llama-2").bundled == "llama2"
    save_tokenizer(tmp_path / "llama2", small_definition())
    assert (load("llama2").name, load("llama2").bundled) == ("./llama2", None)


@pytest.mark.parametrize("name", [GPT2, SMOLLM2])
def test_hub_tokenizers_are_described_as_transformers_has_them(name):
    tokenizer = load(name)
    peer = transformers.AutoTokenizer.from_pretrained(name)
    assert (tokenizer.bos, tokenizer.eos, tokenizer.pad) == (
        peer.bos_token_id,
        peer.eos_token_id,
        peer.pad_token_id,
    )
    assert tokenizer.vocab_size == len(peer)
    assert tokenizer.chat_templates.get("default") == peer.chat_template
    assert tokenizer.template_tokens.items() <= peer.special_tokens_map.items()
    pinned = f"{name}@{tokenizer.revision}"
    assert load(pinned) == dataclasses.replace(tokenizer, name=pinned)


def test_chat_templates(tmp_path):
    named = [{"name": "default", "template": "one"}, {"name": "tool_use", "template": "two"}]
    tokenizer = save_tokenizer(tmp_path, small_definition(), chat_template=named)
    assert tokenizer.chat_templates == {"default": "one", "tool_use": "two"}
    (tmp_path / "chat_template.jinja").write_bytes(b"three\r\n")
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "rag.jinja").write_text("four")
    assert load(str(tmp_path)).chat_templates == {"default": "three\n", "rag": "four"}


@pytest.mark.parametrize(
    "content",
    [
        b"",
        b"version https://git-lfs",
        b"[]",
        b"{}",
        b'{"model": {"type": "BPE", "merges": 3}}',
        b'{"model": {}}',
    ],
)
def test_a_damaged_file_is_named(tmp_path, content):
    (tmp_path / "broken.json").write_bytes(content)
    with pytest.raises(TokenmillError, match=r"broken\.json is not a tokenizer\.json"):
        load(str(tmp_path / "broken.json"))


def test_missing_and_damaged_parts_are_named(tmp_path):
    with pytest.raises(TokenmillError, match=r"holds no tokenizer\.json"):
        load(str(tmp_path))
    for name in (str(tmp_path / "absent"), "absent.json", "./qwen3"):
        with pytest.raises(TokenmillError, match="is no file, folder or Hub id"):
            load(name)
    save_tokenizer(tmp_path, small_definition())
    (tmp_path / "tokenizer_config.json").write_text("{")
    with pytest.raises(TokenmillError, match=r"Cannot read .*tokenizer_config\.json"):
        load(str(tmp_path))


def test_a_file_that_changes_while_in_use_is_refused(tmp_path, monkeypatch):
    tokenizer = save_tokenizer(tmp_path, small_definition("<changing>"))
    (tmp_path / "tokenizer.json").write_text(json.dumps(small_definition("<changed>")))
    monkeypatch.setenv("TOKENMILL_CACHE", str(tmp_path / "another machine"))
    with pytest.raises(TokenmillError, match="changed while in use"):
        reference(tokenizer, "text")


class RefusingHub(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        status, code = {
            "google": (401, "GatedRepo"),
            "nobody": (404, "RepoNotFound"),
            "Qwen": (404, "RevisionNotFound"),
            "weights": (404, "EntryNotFound"),
        }[self.path.split("/")[1]]
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *args):
        pass


REPORT_FAILURES = """
import sys
from tokenmill.errors import TokenmillError
from tokenmill.tokenizer import load
for name in sys.argv[1:]:
    try:
        load(name)
    except TokenmillError as error:
        print(error)
"""


def test_the_hubs_refusals_say_what_to_do(tmp_path):
    def failures(*names, **settings):
        environment = (
            os.environ
            | settings
            | {
                "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
                "HF_HOME": str(tmp_path),
                "HF_HUB_CACHE": str(tmp_path),
                "HF_TOKEN": "hf_dummy",
                "no_proxy": "127.0.0.1",
            }
        )
        command = [sys.executable, "-c", REPORT_FAILURES, *names]
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout

    with http.server.HTTPServer(("127.0.0.1", 0), RefusingHub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        names = ("google/gemma-4-12B-it", "nobody/nothing", "Qwen/Qwen3-1.7B@old", "weights/only")
        gated, unknown, revision, no_file = failures(*names).splitlines()
        offline = failures("Qwen/Qwen3-1.7B", HF_HUB_OFFLINE="1")
        server.shutdown()
    assert "gated" in gated and "hf auth login" in gated and "--tokenizer gemma4" in gated
    assert "does not exist" in unknown and "cl100k_base" in unknown
    assert "no such revision" in revision
    assert "has no tokenizer.json" in no_file
    assert "HF_HUB_OFFLINE" in offline and "--tokenizer qwen3" in offline
