import os
import subprocess
import sys
import zlib

import numpy as np
import pytest
from support.loading import EXAMPLES, write_store

import tokenmill

pytestmark = pytest.mark.slow
# torchrun's store listens on every interface whatever --master-addr says. It shares one that is
# already on its port, so this starts that on a loopback socket first.
TORCHRUN_ON_LOOPBACK = """
import socket, sys
from torch.distributed import TCPStore, run
listener = socket.create_server(("127.0.0.1", 0))
port = listener.getsockname()[1]
store = TCPStore("127.0.0.1", port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())
run.main(["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}", *sys.argv[1:]])
"""


def train(folder, launcher, steps):
    """Each step's number, loss and the checksum of its global batch."""
    options = ["--steps", str(steps), "--vocab-size", "64", "--seq-len", "16"]
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    done = subprocess.run(
        [sys.executable, *launcher, EXAMPLES / "train_tiny.py", "store", *options],
        cwd=folder,
        env=os.environ | {"GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=180,
    )
    assert done.returncode == 0, done.stderr
    lines = [line.split() for line in done.stdout.splitlines()]
    return [(int(line[1]), float(line[3]), int(line[5], 16)) for line in lines]


def test_two_processes_train_and_one_resumes_with_the_batches_of_an_unbroken_run(tmp_path):
    counting = [np.arange(start, 64) for start in np.random.default_rng(0).integers(0, 40, 60)]
    store = write_store(tmp_path / "store", counting)
    log = train(tmp_path, ["-c", TORCHRUN_ON_LOOPBACK], 13) + train(tmp_path, [], 30)
    steps, losses, checksums = zip(*log, strict=True)

    unbroken = tokenmill.Loader(tokenmill.open(store, seq_len=16), 8)
    assert steps == tuple(range(30))
    assert checksums == tuple(zlib.crc32(unbroken.batch(step)["input_ids"].astype("i8")) for step in steps)
    assert losses[0] == pytest.approx(np.log(64), abs=0.5)
    assert losses[-1] < losses[13] / 2 and losses[13] < losses[0] / 2
