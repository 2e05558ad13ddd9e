import numpy as np
import pytest
from array_record.python.array_record_module import ArrayRecordWriter

import tokenmill
from tokenmill import storage
from tokenmill.formats.riegeli import PlainRecords


@pytest.mark.parametrize(("count", "width"), [(9000, 2), (9000, 33), (300, 1025), (12, 40_000)])
@pytest.mark.parametrize(
    "options", ["group_size:1,uncompressed", "group_size:1", "group_size:4,uncompressed"]
)
def test_only_plain_records_are_read_from_the_map_and_all_read_right(tmp_path, count, width, options):
    rows = np.random.default_rng(0).integers(0, 2**31, (count, width), np.int32)
    writer = ArrayRecordWriter(path := str(tmp_path / "shard_00000.arrayrecord"), options)
    for row in rows:
        writer.write(row.tobytes())
    writer.close()
    order = np.random.default_rng(1).permutation(count)
    assert np.array_equal(tokenmill.open(path, dtype="int32").take(order), rows[order])
    is_plain = PlainRecords(storage.pin(path), 4 * width).read(order) is not None
    assert is_plain == (options == "group_size:1,uncompressed")
