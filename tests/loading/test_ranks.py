"""Every row goes to exactly one rank, whatever launched them and whichever framework loops."""

import json
import os
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack, nullcontext
from pathlib import Path

import pytest
from support.loading import SOURCE_SPAN, numbered, ranks, row_ids

from tokenmill import Loader, TokenmillError

SRUN = "SLURM_PROCID=3 SLURM_NTASKS=4 SLURM_STEP_NUM_TASKS=4"


@pytest.fixture
def launched(tmp_path, monkeypatch):
    def rows(variables, **options):
        for variable in variables.split():
            monkeypatch.setenv(*variable.split("="))
        return row_ids(Loader(numbered(tmp_path, 8), 1, shuffle=False, shift=True, epochs=1, **options))

    return rows


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("variables", "rows", "warns"),
    [
        (SRUN, [3, 7], True),
        ("OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1", [2, 6], True),
        ("PMI_RANK=1 PMI_SIZE=4", [1, 5], True),
        (f"{SRUN} WORLD_SIZE=4", [3, 7], False),
        (f"{SRUN} WORLD_SIZE=8 RANK=6", [6], False),  # torchrun on each node
        ("SLURM_PROCID=0 SLURM_NTASKS=4", list(range(8)), False),  # a batch script without srun
        ("WORLD_SIZE=4 NODE_RANK=0 LOCAL_RANK=2", [2, 6], False),  # Lightning
    ],
)
def test_each_launcher_gives_the_rank(launched, variables, rows, warns):
    with pytest.warns(UserWarning, match="pass world_size=1") if warns else nullcontext():
        assert launched(variables) == rows
    assert launched(variables, world_size=8 // len(rows)) == rows
    assert launched(variables, world_size=1) == list(range(8))


def test_a_rank_that_cannot_be_known_is_asked_for(launched):
    with pytest.raises(TokenmillError, match=r"Pass rank=.*train_dataloader"):
        launched("WORLD_SIZE=4 NODE_RANK=1 LOCAL_RANK=0")


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    """By attempt, what each of two real ranks got."""
    folder = tmp_path_factory.mktemp("ranks")
    tests = str(Path(__file__).parent.parent)
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [tests, os.environ.get("PYTHONPATH")])),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": "1",  # never used, since the store is a file. Lightning would look for a free one.
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
    }
    with ExitStack() as stack:
        log, processes = stack.enter_context((folder / "log").open("w")), []
        for rank in "01":
            command = [sys.executable, "-m", "support.two_ranks", rank, folder]
            processes.append(subprocess.Popen(command, cwd=folder, env=environment, stdout=log, stderr=log))
            stack.callback(processes[-1].kill)
        assert [process.wait(300) for process in processes] == [0, 0], (folder / "log").read_text()[-5000:]
    first, second = (json.loads((folder / f"seen{rank}.json").read_text()) for rank in "01")
    return {attempt: (first[attempt], second[attempt]) for attempt in first}


@pytest.mark.slow
def test_a_loader_follows_the_process_group_and_lightning_resumes_it(seen, tmp_path):
    first, second = map(row_ids, ranks(numbered(tmp_path, 64), 4, 2, epochs=1, shift=True))
    assert seen["made in the group"] == seen["lightning"] == (first, second)
    assert seen["peeked at"] == (first[4:], second[4:])
    assert seen["lightning resumed"] == (first[12:], second[12:])


@pytest.mark.slow
@pytest.mark.parametrize("attempt", ["lightning dataset", "accelerate", "accelerate alone"])
def test_a_framework_that_shards_gives_every_row_once(seen, attempt):
    first, second = seen[attempt]
    assert len(first) == 32 and sorted(first + second) == list(range(64))


@pytest.mark.slow
def test_trainer_on_two_ranks_sees_every_row_once_resumes_and_keeps_shares(seen):
    first, second = seen["trainer"]
    assert sorted(first[:32] + second[:32]) == sorted(first[32:] + second[32:]) == list(range(64))
    assert seen["trainer resumed"] == (first[20:], second[20:])
    mixed = Counter(row for rows in seen["trainer mixture"] for row in rows)
    assert Counter((row // SOURCE_SPAN, count) for row, count in mixed.items()) == {(0, 1): 24, (1, 2): 4}


@pytest.mark.slow
@pytest.mark.parametrize(
    "attempt", ["trainer refusal", "accelerate refusal True", "accelerate refusal False"]
)
def test_sharding_twice_stops_every_rank(seen, attempt):
    assert all("CausalLMDataset" in message for message in seen[attempt])
