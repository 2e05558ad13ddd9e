"""Read the demo's three datasets with tokenmill, and check a row of each against the bytes on disk."""

import struct
import sys
from pathlib import Path

import numpy as np
from array_record.python.array_record_module import ArrayRecordReader

import tokenmill

out = Path(sys.argv[1])

_, offset, size = np.fromfile(out / "A/train/index/sample_locations.bin", "<u8", 3).tolist()
samples = out / "A/train/tokenized-samples/train-tokenized-samples.bin"
first_rows = {
    "A": (tokenmill.open(out / "A"), np.fromfile(samples, "<u4", size // 4, offset=offset)),
    "B": (
        tokenmill.open(out / "B", split="combined", seq_len=64),
        struct.unpack_from("<65I", (out / "B/combined.bin").read_bytes()),
    ),
    "C": (
        tokenmill.open(out / "C"),
        np.frombuffer(ArrayRecordReader(str(out / "C/shard_00000.arrayrecord")).read([0])[0], "<i4"),
    ),
}
for name, (dataset, stored) in first_rows.items():
    np.testing.assert_array_equal(dataset[0], stored)
    batch = next(iter(tokenmill.Loader(dataset, batch_size=4)))
    print(
        f"{name}: {len(dataset)} rows of {dataset.row_len}; a batch is {batch['input_ids'].shape}; "
        f"{dataset[0][:6]}…"
    )
