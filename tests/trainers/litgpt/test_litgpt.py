import re
import subprocess

import numpy as np
import pytest
import torch
from litdata import StreamingDataset, TokensLoader
from litdata.streaming import Cache


@pytest.mark.parametrize("dtype", ["int32", "uint16"])
def test_litdata_reads_every_row_of_many_chunks(build, dtype):
    built = build("--format", "litdata", "--seq-len", 32, "--shard-tokens", 3000, "--dtype", dtype)
    rows = StreamingDataset(str(built.path / "train"), item_loader=TokensLoader(block_size=33))
    assert [row.tolist() for row in rows] == built.rows(33)
    assert built.card_ids() == built.rows(33)[0]


def test_the_card_reads_documents(build):
    built = build("--format", "litdata")
    assert built.card_ids() == built.rows(1025)[0]


@pytest.mark.parametrize("make", [torch.IntTensor, torch.LongTensor, lambda ids: np.array(ids, np.uint16)])
def test_tokenmill_reads_what_litdata_wrote(foreign, make):
    documents = [list(range(start, 3 * start)) for start in range(1, 30)]
    (foreign.path / "train").mkdir(parents=True)
    cache = Cache(str(foreign.path / "train"), chunk_bytes=1000, item_loader=TokensLoader())
    for number, ids in enumerate(documents):
        cache[number] = make(ids)
    cache.done()
    cache.merge()
    read = foreign.columns()
    assert [part.tolist() for part in np.split(read["tokens"], read["ends"][:-1])] == documents


def test_litgpt_pretrains_with_the_printed_command(build):
    lines = build("--trainer", "litgpt", "--seq-len", 32).lines.strip().replace("MODEL", "pythia-14m")
    small = "--train.max_tokens 512 --train.global_batch_size 4 --train.lr_warmup_steps 1 --eval.max_iters 2"
    command = f"{lines} {small} --data.num_workers 0 --devices 1 --precision 32-true --logger_name csv"
    done = subprocess.run(["bash", "-c", command], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    losses = [float(loss) for loss in re.findall(r"loss train: ([\d.]+)", done.stdout)]
    assert len(losses) == 4 and losses[-1] < losses[0]
