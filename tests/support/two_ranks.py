"""One of two processes that try each framework in turn, and write down the rows that they got."""

import json
import os
import sys
from itertools import islice
from pathlib import Path

import torch.distributed as dist
from accelerate import Accelerator
from torch.utils.data import DataLoader
from transformers import Trainer

from support.loading import numbered, row_ids
from support.trainers import arguments, fit, recording_model
from tokenmill import Loader, Mixture, TokenmillError
from tokenmill.torch import CausalLMDataset, TorchLoader

rank, folder = int(sys.argv[1]), Path(sys.argv[2])
dataset, other = numbered(folder / str(rank), 64), numbered(folder / str(rank), 4, source=1)
seen = {}


def batches(**options):
    return TorchLoader(Loader(dataset, 4, shift=True, **options))


def train(rows, resume=None, **options):
    model, trained = recording_model()
    Trainer(model, arguments(folder, **options), train_dataset=rows).train(resume and str(folder / resume))
    return trained


def refusal(attempt):
    try:
        attempt()
    except TokenmillError as error:
        return str(error)


# Under Lightning's launcher, the first process makes its loaders before it knows of the second.
early, peeked = batches(epochs=1), batches(epochs=1)
next(iter(peeked))
dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2)
seen["made in the group"], seen["peeked at"] = row_ids(batches(epochs=1)), row_ids(peeked)

os.environ.update(WORLD_SIZE="2", LOCAL_RANK=str(rank), NODE_RANK="0")
ddp = {"devices": 2, "strategy": "ddp"}
seen["lightning"] = fit(early, max_epochs=1, **ddp).trained
seen["lightning dataset"] = fit(DataLoader(CausalLMDataset(dataset), 4), max_epochs=1, **ddp).trained
fit(batches(), max_steps=3, save={"dirpath": folder, "filename": "{step}", "every_n_train_steps": 3}, **ddp)
seen["lightning resumed"] = fit(batches(), max_steps=8, resume=folder / "step=3.ckpt", **ddp).trained

os.environ.update(WORLD_SIZE="2", RANK=str(rank), LOCAL_WORLD_SIZE="2")
rows = CausalLMDataset(dataset)
seen["trainer"] = train(rows, num_train_epochs=2, save_strategy="steps", save_steps=5)
seen["trainer resumed"] = train(rows, "checkpoint-5", num_train_epochs=2)
seen["trainer mixture"] = train(CausalLMDataset(Mixture({"a": (dataset, 3), "b": (other, 1)}), 3 * 32))
seen["trainer refusal"] = refusal(lambda: train(batches(epochs=1)))

accelerator = Accelerator(cpu=True)
model, seen["accelerate"] = recording_model()
model, prepared = accelerator.prepare(model, DataLoader(rows, 4, shuffle=True))
for batch in prepared:
    accelerator.backward(model(**batch).loss)
seen["accelerate alone"] = row_ids(accelerator.prepare(DataLoader(batches(epochs=1, world_size=1), None)))
for dispatches in (True, False):
    accelerator.dataloader_config.dispatch_batches = dispatches
    twice = accelerator.prepare(DataLoader(batches(epochs=1), None if dispatches else 1))
    seen[f"accelerate refusal {dispatches}"] = refusal(lambda twice=twice: list(islice(twice, 1)))

(folder / f"seen{rank}.json").write_text(json.dumps(seen))
dist.barrier()
os._exit(0)  # freeing the wrappers of the models can wait for ever on gloo's threads
