"""The card's Python. Each block builds on those above it, and a reader leaves its first sample in `ids`."""

import json

import numpy as np

from tokenmill.dataset.manifest import Manifest
from tokenmill.hub.card_layouts import stores_mask

_USUAL_SEQ_LEN = 1024

LIBRARIES = {
    "native": "NumPy",
    "forager": "Data Forager (`pip install data-forager`)",
    "raw": "NumPy",
    "arrayrecord": "Grain (`pip install grain`)",
    "megatron": "Megatron (`pip install megatron-core`)",
    "llmc": "NumPy",
    "datatrove": "datatrove (`pip install datatrove torch`)",
    "parquet": "`datasets` (`pip install datasets`)",
}

# Names in these come from split names, which hold no quotes.
_READERS = {
    "native": """
import numpy as np

tokens = np.memmap(f"{{path}}/{stem}.tokens", "{dtype}", mode="r")
docs = np.memmap(f"{{path}}/{stem}.docs", "<i8", mode="r")
ends = docs[: len(docs) // 3]
ids = tokens[: ends[0]]  # the first document
""",
    "forager": """
import numpy as np
from data_forager.datasets.tokens import TokensDataset

rows = TokensDataset.create_from_index_on_filesystem(f"{{path}}/{split}", token_dtype=np.{dtype_name})
ids = rows[0]
""",
    "forager with masks": """
from data_forager.datasets.tokens_with_aux import TokensWithAuxDataset

rows = TokensWithAuxDataset.create_from_index_on_filesystem(f"{{path}}/{split}")
ids, ignored = rows[0]["tokens"], rows[0]["loss_mask"]
""",
    "raw": """
import numpy as np

tokens = np.memmap(f"{{path}}/{stem}.bin", "{dtype}", mode="r")
ids = tokens[:{width}]
""",
    "arrayrecord": """
from pathlib import Path

import grain
import numpy as np

shards = sorted(map(str, Path(path).glob("{folder}shard_*.arrayrecord")))
source = grain.sources.ArrayRecordDataSource(shards)
rows = grain.MapDataset.source(source).map(lambda record: np.frombuffer(record, "{dtype}"))
batches = rows.shuffle(seed=0).batch(8)
ids = rows[0]
""",
    "megatron": """
from megatron.core.datasets.indexed_dataset import IndexedDataset

documents = IndexedDataset(f"{{path}}/{stem}")
ids = documents[0]
""",
    "llmc": """
import numpy as np

shard = f"{{path}}/{stem}.bin"
magic, version, count = np.fromfile(shard, "<i4", 3)
tokens = np.memmap(shard, "{dtype}", mode="r", offset=1024, shape=int(count))
ids = tokens[:{width}]
""",
    "datatrove": """
from datatrove.utils.dataset import DatatroveFolderDataset

rows = DatatroveFolderDataset(f"{{path}}/{split}", seq_len={width_less_one}, token_size={token_size})
ids = rows[0]["input_ids"]
""",
    "parquet": """
from datasets import load_dataset

rows = load_dataset(path, split="{split}")
ids = rows[0]["input_ids"]
""",
}


def example_split(manifest: Manifest) -> str | None:
    filled = [file.split for file in manifest.files]
    return "train" if "train" in filled else next(iter(filled), None)


def download(repository: str) -> str:
    return f"""
from huggingface_hub import snapshot_download

path = snapshot_download("{repository}", repo_type="dataset")
"""


def own_reader(manifest: Manifest, split: str) -> str:
    suffixes = (".tokens", ".bin", ".arrayrecord", ".ds", ".parquet")
    file = next(file for file in manifest.files if file.split == split and file.path.endswith(suffixes))
    first, dtype = file.path, np.dtype(manifest.dtype)
    width = manifest.row_len or max(min(_USUAL_SEQ_LEN + 1, file.size // dtype.itemsize), 2)
    masked = manifest.format == "forager" and stores_mask(manifest, split)
    return _READERS["forager with masks" if masked else manifest.format].format(
        split=split,
        stem=first.rpartition(".")[0],
        folder=first[: first.rfind("/") + 1],
        dtype=dtype.newbyteorder("<").str,
        dtype_name=dtype.name,
        token_size=dtype.itemsize,
        width=width,
        width_less_one=width - 1,
    )


def with_tokenmill(manifest: Manifest, split: str) -> str:
    fitting = min(_USUAL_SEQ_LEN, max(manifest.splits[split].tokens - 1, 1))  # even a tiny split gets a row
    seq_len = "" if manifest.row_len else f", seq_len={fitting}"
    return f"""
import tokenmill

dataset = tokenmill.open(path, split="{split}"{seq_len})
batch = next(iter(tokenmill.Loader(dataset, batch_size=8, seed=0)))
print(batch["input_ids"].shape, batch["labels"].shape)
"""


def decode(manifest: Manifest) -> str:
    assert manifest.tokenizer is not None
    name = manifest.tokenizer.name
    if manifest.tokenization.get("reference_is_derived", "/" not in name):
        return f"""
from splintr import Tokenizer  # pip install splintr-rs

decoder = Tokenizer.from_pretrained({json.dumps(name)}).streaming_decoder_with_special()
print(decoder.add_tokens([int(token) for token in ids]))
"""
    if name.startswith("./") or "://" in name:
        file = name if name.endswith(".json") else f"{name}/tokenizer.json"
        loading = f"from_file({json.dumps(file)})  # not part of this dataset: give the path of your copy"
    else:
        repository, _, revision = name.partition("@")
        loading = f"from_pretrained({', '.join(json.dumps(part) for part in (repository, revision) if part)})"
    return f"""
from tokenizers import Tokenizer

tokenizer = Tokenizer.{loading}
print(tokenizer.decode([int(token) for token in ids], skip_special_tokens=False))
"""
