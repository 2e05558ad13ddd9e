"""Train a tiny language model on the CPU, and resume it with any number of processes.

tokenmill build --splits-dir examples/splits -o data --tokenizer cl100k_base
torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/train_tiny.py data --steps 20
python examples/train_tiny.py data --steps 40
"""

import argparse
import os
import zlib
from itertools import islice
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import tokenmill
from tokenmill.torch import TorchLoader


class TinyModel(nn.Module):
    def __init__(self, vocab_size, seq_len, width=32):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(vocab_size, width), nn.Embedding(seq_len, width)
        self.block = nn.TransformerEncoderLayer(width, 2, 4 * width, dropout=0.0, batch_first=True)
        self.head = nn.Linear(width, vocab_size)

    def forward(self, input_ids):
        seq_len = input_ids.shape[1]
        hidden = self.tokens(input_ids) + self.positions.weight[:seq_len]
        causal = nn.Transformer.generate_square_subsequent_mask(seq_len)
        return self.head(self.block(hidden, causal, is_causal=True))


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("dataset")
    parser.add_argument("--steps", type=int, default=20, help="the step to stop at")
    parser.add_argument("--seq-len", type=int, default=32)
    parser.add_argument("--global-batch", type=int, default=8, help="rows a step, over all processes")
    parser.add_argument("--vocab-size", type=int, help="for a dataset that does not record its tokenizer")
    parser.add_argument("--checkpoint", type=Path, default=Path("tiny.pt"), help="resumed from if it exists")
    parser.add_argument("--save-every", type=int, default=10)
    return parser.parse_args()


def over_all_ranks(tensor):
    """Every rank's tensor, joined in rank order."""
    if not dist.is_initialized():
        return tensor
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor)
    return torch.cat(parts)


def save(parts, path):
    scratch = path.with_name(path.name + ".tmp")
    torch.save({name: part.state_dict() for name, part in parts.items()}, scratch)
    scratch.replace(path)


def main():
    arguments = parse_arguments()
    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if arguments.global_batch % world_size:
        raise SystemExit(f"--global-batch must be a multiple of the {world_size} processes.")
    dataset = tokenmill.open(arguments.dataset, seq_len=arguments.seq_len)
    if not (vocab_size := arguments.vocab_size or dataset.vocab_size):
        raise SystemExit("This dataset does not record its tokenizer. Pass --vocab-size.")
    loader = tokenmill.Loader(dataset, batch_size=arguments.global_batch // world_size, seed=0)

    torch.manual_seed(0)
    model = TinyModel(vocab_size, arguments.seq_len)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if arguments.checkpoint.exists():
        for name, state in torch.load(arguments.checkpoint).items():
            parts[name].load_state_dict(state)
    if world_size > 1:
        dist.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)

    for batch in islice(TorchLoader(loader), max(arguments.steps - loader.step, 0)):
        logits, labels = model(batch["input_ids"]).flatten(0, 1), batch["labels"].flatten()
        # Ranks hold different numbers of trained tokens, so the mean is taken over all of them.
        trained = over_all_ranks((labels != -100).sum()[None]).sum().clamp(min=1)
        loss = nn.functional.cross_entropy(logits, labels, reduction="sum") * world_size / trained
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

        mean_loss = over_all_ranks(loss.detach()[None]).mean()
        checksum = zlib.crc32(over_all_ranks(batch["input_ids"]).numpy())
        if rank == 0:
            print(f"step {loader.step - 1} loss {mean_loss:.4f} batch {checksum:08x}", flush=True)
            if loader.step % arguments.save_every == 0 or loader.step == arguments.steps:
                save(parts, arguments.checkpoint)
    if world_size > 1:
        # A wrapper that outlives the group frees it under the GIL, which gloo's threads may be waiting for.
        del model
        dist.destroy_process_group()


if __name__ == "__main__":
    try:
        main()
    except tokenmill.TokenmillError as error:
        raise SystemExit(str(error)) from None
