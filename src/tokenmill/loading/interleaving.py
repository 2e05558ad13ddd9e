"""Which source of a mixture fills each position, without visiting the positions before it.

The sources are the leaves of a binary tree, and each fork deals its rows to its two branches as evenly as
whole rows allow. In any window a fork is off by less than a row, of which a source below it bears its share.
That adds up to less than 2 rows in a tree of two levels, and less than 3.4 in a Huffman tree, where the
weights on the way to the root grow at least as fast as the Fibonacci numbers.

Saved runs depend on every detail here: never change its results.
"""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from tokenmill.store.columns import Ints

LONGEST_RUN = 1 << 50  # rows; float64 still resolves a fraction of a row there


@dataclass(frozen=True)
class _Node:
    weight: float
    source: int = -1
    branches: "tuple[_Node, _Node] | None" = None  # the lighter one first

    def to_lighter(self, rows: Ints) -> Ints:
        """How many of this fork's first `rows` go to its lighter branch."""
        assert self.branches
        return (rows * (self.branches[0].weight / self.weight) + 0.5).astype(np.int64)


def _tree(weights: Sequence[float]) -> _Node:
    by_weight = attrgetter("weight")
    nodes = sorted((_Node(weight, source) for source, weight in enumerate(weights) if weight), key=by_weight)
    fits_two_levels = len(nodes) <= 4
    while len(nodes) > 1:
        light, heavy = sorted([nodes.pop(0), nodes.pop(0)], key=by_weight)
        fork = _Node(light.weight + heavy.weight, branches=(light, heavy))
        place = len(nodes) if fits_two_levels else bisect.bisect(nodes, fork.weight, key=by_weight)
        nodes.insert(place, fork)
    return nodes[0]


def interleave(weights: Sequence[float], positions: Ints) -> tuple[Ints, Ints]:
    """For each position: its source, and how many rows that source gave before it."""
    sources, earlier = np.empty_like(positions), np.empty_like(positions)
    pending = [(_tree(weights), np.arange(len(positions)), positions)]
    while pending:
        node, places, rows = pending.pop()
        if node.branches is None:
            sources[places], earlier[places] = node.source, rows
        elif len(places):
            light_rows = node.to_lighter(rows)
            is_light = node.to_lighter(rows + 1) > light_rows
            pending.append((node.branches[0], places[is_light], light_rows[is_light]))
            pending.append((node.branches[1], places[~is_light], (rows - light_rows)[~is_light]))
    return sources, earlier


def counts_before(weights: Sequence[float], position: int) -> Ints:
    """How many rows each source gives before `position`."""
    counts = np.zeros(len(weights), np.int64)
    pending = [(_tree(weights), np.array([position]))]
    while pending:
        node, rows = pending.pop()
        if node.branches is None:
            counts[node.source] = rows[0]
        else:
            light_rows = node.to_lighter(rows)
            pending += zip(node.branches, [light_rows, rows - light_rows], strict=True)
    return counts


def rows_until_spent(weights: Sequence[float], remaining: Ints) -> int:
    """The length of the run that ends as the first source gives the last of its `remaining` rows."""
    in_use = np.asarray(weights) > 0

    def is_any_spent(rows: int) -> bool:
        return bool(np.any((counts_before(weights, rows) >= remaining) & in_use))

    return bisect.bisect_left(range(int(remaining[in_use].sum())), True, key=is_any_spent)
