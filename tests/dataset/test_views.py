import pickle

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from support.pipeline import whole

from tokenmill.dataset import views
from tokenmill.dataset.blocks import Block
from tokenmill.dataset.columns import ArrayColumn
from tokenmill.dataset.fingerprint import Digest, digest

PIECES = st.lists(
    st.tuples(st.integers(0, 40_000), st.sampled_from([0, 1, 5, 300, 20_000])), min_size=1, max_size=12
)


@given(PIECES, st.data())
def test_a_rearranged_column_reads_like_its_pieces_joined(pieces, data):
    starts, lengths = np.array(pieces).T
    column = views.Rearranged(
        ArrayColumn(np.arange(60_000)), ArrayColumn(starts), ArrayColumn(np.cumsum(lengths))
    )
    expected = np.concatenate([np.arange(start, start + length) for start, length in pieces])
    low, high = sorted(data.draw(st.tuples(*[st.integers(0, len(expected))] * 2)))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(column)).read(low, high), expected[low:high])
    gathered = column.gather(np.array([low, 0]), np.array([high - low, low]))
    np.testing.assert_array_equal(gathered, np.append(expected[low:high], expected[:low]))


@given(st.lists(st.integers(1, 9), min_size=1), st.data())
def test_clipped_ends(lengths, data):
    ends, stop = np.cumsum(lengths), data.draw(st.integers(0, sum(lengths)))
    column, expected = views.ClippedEnds(ArrayColumn(ends), stop), [*ends[ends < stop], stop] if stop else []
    assert whole(column) == expected
    values = np.arange(-1, stop + 3)
    np.testing.assert_array_equal(column.count_up_to(values), np.searchsorted(expected, values, side="right"))


@given(st.integers(0, 7000), st.integers(0, 7000), st.sampled_from(["uint16", "int32", "uint32"]))
def test_a_digest_does_not_depend_on_the_cut_or_the_dtype(cut, changed, dtype):
    random = np.random.default_rng(0)
    tokens, mask = random.integers(0, 1 << 16, 7001), random.integers(0, 2, 7001, np.uint8)
    ends = np.arange(1, 7002, 70)
    first = Block(tokens[:cut].astype(dtype), mask[:cut], ends[ends <= cut])
    second = Block(tokens[cut:].astype(dtype), mask[cut:], ends[ends > cut] - cut)
    expected = digest(Block(tokens, mask, ends))
    assert Digest() + digest(first) + digest(second) == expected
    tokens[changed] ^= 1
    assert digest(Block(tokens, mask, ends)).tokens != expected.tokens
