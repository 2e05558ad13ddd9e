import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.pipeline import whole

from tokenmill import TokenmillError
from tokenmill.dataset.columns import ArrayColumn
from tokenmill.dataset.split import Split
from tokenmill.packing import best_fit as bestfit
from tokenmill.packing.best_fit import assign_rows, best_fit

LENGTHS = st.lists(st.integers(1, 90), min_size=1, max_size=120)


def numbered(lengths, mask=None):
    """Each token is its own position, so any loss, repeat or reordering shows."""
    tokens = ArrayColumn(np.arange(sum(lengths)))
    return Split(
        tokens=tokens, ends=ArrayColumn(np.cumsum(lengths)), mask=None if mask is None else ArrayColumn(mask)
    )


def pieces(split):
    return [piece.tolist() for piece in np.split(np.array(whole(split.tokens)), whole(split.ends)[:-1])]


@given(LENGTHS, st.integers(90, 200))
def test_rows_are_as_full_as_under_textbook_best_fit_decreasing(lengths, width):
    fills = []
    for length in sorted(lengths, reverse=True):
        fitting = [row for row, fill in enumerate(fills) if fill + length <= width]
        if fitting:
            fills[max(fitting, key=fills.__getitem__)] += length
        else:
            fills.append(length)
    assert sorted(np.bincount(assign_rows(np.array(lengths), width), lengths)) == sorted(fills)


@given(LENGTHS, st.integers(1, 100), st.sampled_from([7, 1000]))
def test_text_loses_no_token_and_is_cut_only_where_it_must_be(lengths, width, window):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(bestfit, "WINDOW_DOCUMENTS", window)
        packed, losses = best_fit(numbered(lengths), width, width)
    ends = np.cumsum(lengths).tolist()
    expected = [
        list(range(start, min(start + width, end)))
        for end, length in zip(ends, lengths, strict=True)
        for start in range(end - length, end, width)
    ]
    assert sorted(pieces(packed)) == expected
    fills = np.diff(whole(packed.row_ends), prepend=0)
    assert fills.min() > 0
    assert fills.max() <= width
    assert set(whole(packed.row_ends)) <= set(whole(packed.ends))
    assert (losses.cut_documents, losses.tokens) == (sum(length > width for length in lengths), {})


@given(LENGTHS, st.integers(2, 100), st.sampled_from(["drop", "truncate"]), st.integers(0, 9))
def test_conversations_stay_whole_or_are_counted(lengths, width, overlong, seed):
    mask = (np.random.default_rng(seed).random(sum(lengths)) < 0.05).astype(np.uint8)
    packed, losses = best_fit(numbered(lengths, mask), width, width, overlong)
    expected = [
        document[:width]
        for document in pieces(numbered(lengths))
        if len(document) <= width or (overlong == "truncate" and mask[document[1:width]].any())
    ]
    assert sorted(filter(None, pieces(packed))) == expected
    assert whole(packed.mask) == mask[whole(packed.tokens)].tolist()
    assert len(expected) + losses.documents.total() == len(lengths)
    assert len(packed.tokens) + losses.tokens.total() == sum(lengths)


def test_an_overlong_conversation_can_fail_the_plan():
    with pytest.raises(TokenmillError, match="9 tokens does not fit a row of 8"):
        best_fit(numbered([8, 9], np.ones(17, np.uint8)), 8, 8, "fail")


def test_the_plan_never_changes():
    packed, _ = best_fit(numbered([3, 9, 2, 5, 5, 1, 4, 3]), 8, 8)
    assert [piece[0] for piece in pieces(packed)] == [0, 14, 3, 11, 12, 24, 25, 19, 29]
    assert whole(packed.row_ends) == [8, 16, 24, 32]
