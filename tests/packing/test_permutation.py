import math
from collections import Counter

import numpy as np
import pytest

from tokenmill.packing.shuffle import Permutation


def whole(count, *key):
    return Permutation(count, *key).take(np.arange(count))


def assert_uniform(counts):
    """Chi-squared, within five standard deviations either way: too even is a fault too."""
    counts = np.ravel(counts)
    statistic = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
    assert abs(statistic - (len(counts) - 1)) < 5 * math.sqrt(2 * (len(counts) - 1))


def test_it_is_a_bijection_around_powers_of_two_and_squares():
    counts = {2**bits + step for bits in range(18) for step in (-1, 0, 1)} | {33**2 - 1, 33**2, 33**2 + 1}
    for count in counts:
        assert np.array_equal(np.sort(whole(count, 0)), np.arange(count)), count


@pytest.mark.parametrize("count", [2**32 + 1, 10**15, 2**63 - 1])
def test_huge_counts_stay_in_range_and_spread(count):
    items = Permutation(count, 0).take(count - 1 - np.arange(20_000))
    assert len(np.unique(items)) == 20_000
    assert_uniform(np.bincount(items // -(-count // 50), minlength=50))


def test_released_orders_never_change():
    assert whole(10, 0).tolist() == [4, 1, 8, 7, 2, 5, 0, 6, 9, 3]
    assert Permutation(1024, 7, "web", 3).take(np.arange(4)).tolist() == [424, 151, 642, 65]
    assert Permutation(1025, 7, "web", 3).take(np.arange(4)).tolist() == [784, 261, 449, 911]
    assert Permutation(10**12, -1, "é").take(np.array([0, 10**12 - 1])).tolist() == [
        657458685862,
        353715925896,
    ]


def test_keys_that_differ_at_all_give_unrelated_orders():
    orders = [whole(5000, *key) for key in [(0, 1), (1, 0), (1,), ("1",), (0, "1"), ("0", "1"), ("01",)]]
    for index, order in enumerate(orders):
        assert all((order == other).sum() < 10 for other in orders[:index])
    assert np.array_equal(whole(5000, np.int64(1)), orders[2])


def test_every_order_of_a_tiny_set_is_equally_likely():
    orders = Counter(tuple(whole(4, seed)) for seed in range(2400))
    assert len(orders) == 24
    assert_uniform(list(orders.values()))


@pytest.mark.parametrize("count", [1025, 65_537, 2**20])
def test_neighbours_say_nothing_about_each_other(count):
    positions = np.arange(min(count, 50_000))
    items = Permutation(count, 0).take(positions)
    for first, second in [
        (positions * 8 // len(positions), items * 8 // count),
        (positions % 8, items % 8),
        (items[:-1:2] % 8, items[1::2] % 8),
        (items[:-1:2] * 8 // count, items[1::2] * 8 // count),
    ]:
        assert_uniform(np.bincount(first * 8 + second, minlength=64))


def test_a_position_outside_is_refused():
    for position in (-1, 5000):
        with pytest.raises(IndexError):
            Permutation(5000, 0).take(np.array([position]))
