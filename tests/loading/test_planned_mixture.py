"""Mixtures with `max_epochs` and `phases`, and their file."""

from collections import Counter
from itertools import islice

import pytest
from support.loading import SOURCE_SPAN, global_rows, numbered, ranks, row_ids
from support.trainers import arguments, recording_model
from torch.utils.data import DataLoader
from transformers import Trainer

from tokenmill import Loader, Mixture, TokenmillError
from tokenmill.torch import CausalLMDataset

SEQ_LEN = 3


@pytest.fixture
def planned(tmp_path):
    a, b, c = (numbered(tmp_path, rows, source) for source, rows in enumerate([400, 10, 1500]))
    return lambda **plan: Mixture({"a": (a, 0.2), "b": (b, 0.2), "c": (c, 0.6)}, **plan)


def first_rows(mixture, count):
    return row_ids(islice(Loader(mixture, 1), count))


def tally(rows):
    counts = Counter(row // SOURCE_SPAN for row in rows)
    return [counts[source] for source in range(3)]


def of_source(rows, source):
    return [row for row in rows if row // SOURCE_SPAN == source]


def test_the_others_share_the_weight_of_a_source_that_is_used_up(planned):
    rows = first_rows(planned(max_epochs={"b": 2.5}), 1200)
    assert sorted(Counter(of_source(rows, 1)).values()) == [2] * 5 + [3] * 5
    assert rows[:100] == first_rows(planned(), 100)
    assert tally(rows[200:]) == pytest.approx([250, 0, 750], abs=2)


def test_the_run_ends_when_all_are_used_up(planned):
    mixture = planned(max_epochs={"a": 1, "b": 3, "c": 0.29})
    loader = Loader(mixture, 7)
    assert len(loader) == 124 and tally(row_ids(loader)) == [400, 30, 435]
    assert mixture.repeats(1e9) == {"a": 1, "b": 3, "c": 0.29}
    assert tally(row_ids(Loader(mixture, 7, epochs=2))) == [400, 20, 435]
    with pytest.raises(TokenmillError, match="holds only 2,595 tokens"):
        CausalLMDataset(mixture, tokens=2596)


@pytest.mark.filterwarnings("error")
def test_phases_after_an_early_end_draw_a_warning(planned):
    phases = {30: {"b": 1}, 300: {"a": 1}}
    mixture, message = planned(max_epochs={"b": 1}, phases=phases), "ends after 54 tokens.*from 300 tokens on"
    with pytest.warns(UserWarning, match=message):
        assert len(Loader(mixture, 1)) == 18
    with pytest.warns(UserWarning, match=message):
        Loader(planned(phases=phases), 1, epochs=1)
    with pytest.warns(UserWarning, match=message):
        mixture.repeats(1000)

    before = Loader(planned(phases={3: {"b": 1}}), 1, shift=True)
    list(islice(before, 99))
    after = Loader(planned(max_epochs={"b": 9.5}, phases=phases), 1)  # enough for a new run
    with pytest.warns(UserWarning, match="ends after 297 tokens"):
        after.load_state_dict(before.state_dict())


def test_a_phase_starts_at_its_token_and_each_source_goes_on_where_it_was(planned):
    phases = {"1.5K": {"a": 1, "b": 1, "c": 2}, 300 * SEQ_LEN: {"a": 1}}
    rows, plain = first_rows(planned(phases=phases), 900), first_rows(planned(), 3000)
    assert rows[:300] == plain[:300] and tally(rows[300:500]) == [200, 0, 0]
    assert tally(rows[500:]) == pytest.approx([100, 100, 200], abs=1)
    for source in range(3):
        assert (own := of_source(rows, source)) == of_source(plain, source)[: len(own)]


@pytest.mark.parametrize("saved_at", [0, 8, 10, 25, 40])
def test_a_resume_on_other_ranks_gives_the_same_rows(planned, saved_at):
    mixture = planned(max_epochs={"b": 3}, phases={100 * SEQ_LEN: {"a": 1, "b": 1}, 333: {"b": 1, "c": 1}})
    before = ranks(mixture, 5, 2)
    rows = global_rows(before, saved_at) + global_rows(ranks(mixture, 3, 7, before[0].state_dict()), 20)
    assert rows == first_rows(mixture, len(rows))


def test_a_resume_may_edit_the_future_and_keeps_the_past(planned):
    past, future = {60: {"a": 1, "c": 1}}, {600: {"b": 1}}
    loader = Loader(planned(phases=past | {450: {"a": 1}}), 10)
    rows = row_ids(islice(loader, 12))
    (edited,) = ranks(planned(phases=past | future), 10, 1, loader.state_dict())
    assert rows + row_ids(islice(edited, 20)) == first_rows(planned(phases=past | future), 320)
    (rewritten,) = ranks(planned(phases={60: {"b": 1}}), 10, 1, loader.state_dict())
    assert row_ids(map(rewritten.batch, range(12))) == rows


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ({"max_epochs": {"d": 1}}, "names 'd', and the sources are a, b, c"),
        ({"max_epochs": 4}, "a number for each source"),
        ({"max_epochs": {"b": 0.01}}, "leaves 'b' no row"),
        ({"phases": {"soon": {"a": 1}}}, "count of tokens"),
        ({"phases": {"1K": {"a": 0}}}, "weight above 0"),
        ({"phases": {"1K": {"a": -1}}}, "0 or more"),
        ({"phases": {"1K": {"a": 1}, 1000: {"b": 1}}}, "the same row"),
    ],
)
def test_mistakes_in_a_plan(planned, plan, message):
    with pytest.raises(TokenmillError, match=message):
        planned(**plan)


@pytest.mark.slow
def test_trainer_keeps_the_phases_or_stops(planned, tmp_path):
    rows = CausalLMDataset(mixture := planned(phases={60: {"b": 1}}), tokens=40 * SEQ_LEN)
    model, seen = recording_model()
    Trainer(model, arguments(tmp_path, train_sampling_strategy="sequential"), train_dataset=rows).train()
    assert seen == first_rows(mixture, 40)
    with pytest.raises(TokenmillError, match="train_sampling_strategy='sequential'"):
        Trainer(model, arguments(tmp_path), train_dataset=rows).train()
    assert row_ids(DataLoader(rows, 4, num_workers=2)) == first_rows(mixture, 40)


FILE = """seq_len: 3
sources:
  a: {path: source0-400-3/train.bin, dtype: uint32, weight: 0.2}
  b: {path: source1-10-3/train.bin, dtype: uint32, weight: 2e-1, max_epochs: 4}
  c:
    path: source2-1500-3/train.bin
    dtype: uint32
    weight: .6
phases:
  0.3K: {a: 1, b: 1}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_file_gives_the_same_mixture(planned, tmp_path, encoding):
    (tmp_path / "mixture.yaml").write_text(FILE, encoding, newline="\r\n")
    expected = planned(max_epochs={"b": 4}, phases={300: {"a": 1, "b": 1}})
    assert first_rows(Mixture.from_file(tmp_path / "mixture.yaml"), 300) == first_rows(expected, 300)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("max_epochs", "max_epoch", "4.*max_epoch.*max_epochs"),
        ("weight: .6", "weight: 0,6", "8.*takes a number"),
        ("    weight: .6\n", "", "5.*'c' needs a path and a weight"),
        ("source0", "nowhere", "3.*nowhere"),
        ("  b:", "  a:", "4.*given once"),
        ("{a: 1, b", "{d: 1, b", "names 'd'"),
        ("seq_len: 3\n", "", "seq_len"),
        ("  0.3K:", "  - 0.3K:", "9.*phases takes keys and values"),
    ],
)
def test_mistakes_in_the_file_name_it_and_the_line(planned, tmp_path, old, new, message):
    (tmp_path / "mixture.yaml").write_text(FILE.replace(old, new))
    with pytest.raises(TokenmillError, match=f"mixture.yaml.*{message}"):
        Mixture.from_file(tmp_path / "mixture.yaml")
