import os
import pickle
import tempfile
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tokenmill import TokenmillError
from tokenmill.dataset import buffers
from tokenmill.dataset.columns import (
    ArrayColumn,
    Column,
    Constant,
    FileColumn,
    cut_pieces,
    extents,
    gather_by_reads,
    read_bounds,
)
from tokenmill.dataset.joined import Joined
from tokenmill.storage.memory_maps import release_maps, scratch_array


class ReadOnly(Column):
    """The least that a column must provide."""

    def __init__(self, values):
        self.values, self.dtype = values, values.dtype

    def __len__(self):
        return len(self.values)

    def read(self, start, stop):
        assert 0 <= start <= stop <= len(self.values)
        return self.values[start:stop].copy()


def in_file(path, values, offset=0):
    path.write_bytes(b"\xff" * offset + values.tobytes())
    return FileColumn(str(path), values.dtype, len(values), offset)


def ints(*values):
    return np.array(values, np.int64)


@given(st.data(), st.sampled_from(["<u2", "<u4", "<i8"]), st.sampled_from([0, 3, 1024]))
def test_every_kind_of_column_reads_like_an_array(data, dtype, offset):
    values = np.cumsum(np.random.default_rng(0).integers(0, 4, 2000)).astype(dtype)
    cuts = [0, *sorted(data.draw(st.lists(st.integers(0, 2000), max_size=4))), 2000]
    parts = [values[a:b] for a, b in pairwise(cuts)]
    width = data.draw(st.sampled_from([1, 7, 300]))
    starts = ints(*data.draw(st.lists(st.integers(0, 2000 - width), max_size=6)))
    lengths = ints(*(data.draw(st.sampled_from([0, 1, width])) for _ in starts))
    pieces = [value for a, n in zip(starts, lengths, strict=True) for value in values[a : a + n].tolist()]
    with tempfile.TemporaryDirectory() as folder:
        files = [in_file(Path(folder, str(number)), part, offset) for number, part in enumerate(parts)]
        for column in [
            ArrayColumn(values),
            ReadOnly(values),
            in_file(Path(folder, "whole"), values, offset),
            Joined(files, dtype),
            Joined([ReadOnly(parts[0]), *files[1:]], dtype),
            Joined([ArrayColumn(part.astype("<u2")) for part in parts], dtype),
        ]:
            results = [column.gather(starts, lengths), column.windows(starts, width), column.take(starts)]
            assert results[0].tolist() == pieces == gather_by_reads(column, starts, lengths, 50).tolist()
            assert results[1].tolist() == [values[a : a + width].tolist() for a in starts]
            assert results[2].tolist() == values[starts].tolist()
            assert all(result.dtype == dtype and result.flags.writeable for result in results)
            assert not any(np.shares_memory(result, values) for result in results)
            assert column.count_up_to(starts).tolist() == np.searchsorted(values, starts, "right").tolist()
            assert np.array_equal(
                np.concatenate(list(pickle.loads(pickle.dumps(column)).chunks(700))), values
            )


@given(st.lists(st.lists(st.integers(0, 5), max_size=4), min_size=1, max_size=4))
def test_shifts_turn_the_ends_of_shards_into_ends_of_the_whole(shards):
    ends = np.cumsum([length for shard in shards for length in shard], dtype=np.int64)
    shifts = np.cumsum([0, *map(sum, shards)])[:-1].tolist()
    joined = Joined([ArrayColumn(np.cumsum(shard, dtype=np.int64)) for shard in shards], np.int64, shifts)
    everywhere = np.arange(-1, 90)
    assert joined.read(0, len(joined)).tolist() == joined.take(np.arange(len(ends))).tolist() == ends.tolist()
    assert joined.count_up_to(everywhere).tolist() == np.searchsorted(ends, everywhere, "right").tolist()


def test_bounds_give_extents_and_cut_pieces():
    ends = ArrayColumn(ints(3, 5, 10))
    assert [part.tolist() for part in extents(ends, ints(2, 0))] == [[5, 0], [5, 3]]
    assert read_bounds(ends, 0, 2).tolist() == [0, 3, 5]
    assert read_bounds(ends, 2, 3).tolist() == [5, 10]
    spans, offsets, lengths = cut_pieces(ints(2, 4, 7), ints(5, 0, 3), ends)
    assert (spans.tolist(), offsets.tolist(), lengths.tolist()) == ([0, 1, 2, 2], [2, 0, 0, 2], [1, 2, 2, 3])


def test_a_constant_fills_in_for_a_missing_mask():
    mask = Joined([Constant(1, 200, np.dtype("u1")), ArrayColumn(np.zeros(200, "u1"))], "u1")
    assert mask.windows(ints(200, 0, 150), 100).sum(axis=1).tolist() == [0, 100, 50]


def test_a_file_cut_while_it_is_mapped_is_an_error_and_not_a_crash(tmp_path):
    column = in_file(tmp_path / "shard", np.arange(100_000))
    assert column.take(ints(5)) == 5
    os.truncate(column.path, 4096)
    for read in (lambda: column.take(ints(99_999)), lambda: column.read(0, 100_000)):
        with pytest.raises(TokenmillError, match=r"shard .*cut"):
            read()


def test_a_replaced_file_is_never_read_in_place_of_the_old_one(tmp_path):
    old = in_file(tmp_path / "shard", np.arange(10))
    os.utime(old.path, (1, 1))
    assert old.take(ints(5)) == 5
    os.replace(in_file(tmp_path / "other", np.arange(10) * 2).path, old.path)
    assert old.take(ints(5)) == 5
    assert FileColumn(old.path, old.dtype, 10).take(ints(5)) == 10
    release_maps()
    with pytest.raises(TokenmillError, match="shard was replaced"):
        old.take(ints(5))


def test_a_touched_file_is_still_read_and_a_deleted_one_is_named(tmp_path):
    column = in_file(tmp_path / "shard", np.arange(10))
    column.take(ints(5))
    release_maps()
    os.utime(column.path, (1, 1))
    assert column.take(ints(5)) == 5
    release_maps()
    os.unlink(column.path)
    with pytest.raises(TokenmillError, match="shard cannot be read"):
        column.take(ints(5))


@pytest.mark.parametrize("count", [10, 1 << 18])
def test_scratch_arrays_are_writable_zeros_without_a_name(tmp_path, count):
    values = scratch_array(count, np.int64, str(tmp_path))
    values[-1] = 7
    assert (len(values), values.sum(), list(tmp_path.iterdir())) == (count, 7, [])


def test_memory_is_used_again_only_when_no_view_of_it_is_left():
    first = buffers.empty((32, 4096), np.int32)
    address, kept = first.ctypes.data, first.reshape(-1)[5:].view(np.uint8)[::2]
    del first
    second = buffers.empty((32, 4096), np.int32)
    assert not np.shares_memory(second, kept)
    del kept
    assert buffers.empty((32, 4096), np.int32).ctypes.data == address


def test_a_forked_child_does_not_write_to_our_buffers():
    ours = buffers.empty((1 << 16,), np.int32)
    ours[:] = 1
    if (child := os.fork()) == 0:
        ours[:] = 2
        os._exit(0)
    os.waitpid(child, 0)
    assert (ours == 1).all()
