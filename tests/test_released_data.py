"""What earlier releases wrote still opens. Never rebuild the fixtures; add a folder for a new version."""

import json
from itertools import islice
from pathlib import Path

import pytest
from support.pipeline import documents, run

import tokenmill

V1 = Path(__file__).parent / "fixtures/v1"
EXPECTED = json.loads((V1 / "expected.json").read_text())


def test_a_version_1_store_opens_whole():
    assert {split: documents(V1 / "store", split) for split in ("train", "chat")} == EXPECTED["documents"]


@pytest.mark.parametrize("name", ["store", "packed"])
def test_version_1_checksums_and_fingerprints_still_hold(name):
    done = run("verify", V1 / name)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_version_1_state_continues_in_the_same_order():
    sources = {
        "text": (tokenmill.open(V1 / "store", seq_len=16), 0.4),
        "chat": (tokenmill.open(V1 / "store", "chat", seq_len=16, pack="best-fit"), 0.1),
        "packed": (tokenmill.open(V1 / "packed"), 0.3),
        "foreign": (tokenmill.open(V1 / "foreign", seq_len=16), 0.2),
    }
    loader = tokenmill.Loader(tokenmill.Mixture(sources), 3, seed=5, rank=0, world_size=1)
    loader.load_state_dict(json.loads((V1 / "state.json").read_text()))
    labels = [row for batch in islice(loader, 6) for row in batch["labels"].tolist()]
    assert labels == EXPECTED["labels_after_state"]


def test_the_public_names_are_all_there():
    assert set(tokenmill.__all__) >= {"build", "convert", "open", "Loader", "Mixture", "TokenmillError"}
    assert all(getattr(tokenmill, name) for name in tokenmill.__all__)
