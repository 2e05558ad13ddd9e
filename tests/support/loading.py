"""Small datasets, written byte by byte, whose tokens say where they came from."""

import json
from itertools import islice
from pathlib import Path

import numpy as np

import tokenmill

EXAMPLES = Path(__file__).parent.parent.parent / "examples"
FIXTURES = Path(__file__).parent.parent / "fixtures"
SOURCE_SPAN = 1_000_000


def write_raw(path, tokens, dtype="<u4"):
    path.parent.mkdir(parents=True, exist_ok=True)
    np.asarray(tokens, dtype).tofile(path)
    return path


def numbered(folder, rows, source=0, seq_len=3, eod=None):
    """A dataset in which every token of a row is `source * SOURCE_SPAN + row`."""
    tokens = np.repeat(source * SOURCE_SPAN + np.arange(rows), seq_len + 1)
    path = write_raw(folder / f"source{source}-{rows}-{seq_len}" / "train.bin", tokens)
    return tokenmill.open(path, seq_len=seq_len, dtype="uint32", eod=eod)


def row_ids(batches):
    """Of batches from `numbered` datasets: the rows in order, with -1 for a filler."""
    return [row for batch in batches for row in batch["labels"][:, 0].clip(-1).tolist()]


def ranks(data, batch_size, world_size, state=None, **options):
    loaders = [
        tokenmill.Loader(data, batch_size, rank=rank, world_size=world_size, **options)
        for rank in range(world_size)
    ]
    for loader in loaders if state else []:
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loaders


def global_rows(loaders, steps=None):
    return row_ids(batch for step in islice(zip(*loaders, strict=True), steps) for batch in step)


def write_store(folder, documents, masks=None, per_shard=None):
    """A native store without a manifest. Documents that have masks are conversations."""
    (folder / "train").mkdir(parents=True)
    per_shard = per_shard or len(documents)
    for number, first in enumerate(range(0, len(documents), per_shard)):
        stem, part = folder / "train" / f"shard_{number:05}", slice(first, first + per_shard)
        np.concatenate(documents[part]).astype("<u4").tofile(f"{stem}.tokens")
        ends = np.cumsum([len(document) for document in documents[part]]).astype("<i8")
        origins = np.zeros(len(ends), "<u8,<u4,<u4")
        origins["f0"], origins["f2"] = first + 1 + np.arange(len(ends)), masks is not None
        Path(f"{stem}.docs").write_bytes(ends.tobytes() + origins.tobytes())
        if masks is not None:
            np.concatenate(masks[part]).astype("u1").tofile(f"{stem}.mask")
    return folder


def write_forager(folder, rows):
    write_raw(folder / "tokenized-samples" / f"{folder.name}-tokenized-samples.bin", rows)
    size = 4 * rows.shape[1]
    write_raw(
        folder / "index" / "sample_locations.bin", [(0, i * size, size) for i in range(len(rows))], "<u8"
    )
    (folder / "index" / "file_location.txt").write_text(
        f"tokenized-samples/{folder.name}-tokenized-samples.bin\n"
    )
    return folder


def assert_same_batches(first, second):
    first, second = list(first), list(second)
    assert len(first) == len(second) > 0
    for one, other in zip(first, second, strict=True):
        assert one.keys() == other.keys()
        for key in one:
            np.testing.assert_array_equal(one[key], other[key], err_msg=key)
