import pytest
from support.pipeline import gpt2, make_chats, make_texts
from support.ranges import serve_ranges

import tokenmill


@pytest.fixture(scope="session")
def stores(tmp_path_factory):
    """A folder with the stores `text` and `chat`, each of several shards."""
    folder, options = tmp_path_factory.mktemp("stores"), {"tokenizer": gpt2(), "shard_tokens": 5000}
    tokenmill.build(
        {"train": iter(make_texts(300)), "val": iter(make_texts(20, 1))}, folder / "text", **options
    )
    tokenmill.build(iter(make_chats(80)), folder / "chat", chat_template="chatml", **options)
    return folder


@pytest.fixture
def web(tmp_path, stores, monkeypatch):
    """A server of the test's folder, which holds the stores."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr("tokenmill.storage.remote.RETRY_PAUSES", (0.01,) * 5)
    for store in stores.iterdir():
        (tmp_path / store.name).symlink_to(store)
    with serve_ranges(tmp_path) as server:
        yield server
