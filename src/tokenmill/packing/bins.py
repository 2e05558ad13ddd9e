"""Best-fit decreasing on an array of lengths."""

from bisect import bisect_left, insort
from collections import deque

import numpy as np

from tokenmill.store.columns import Ints


class _OpenRows:
    """Rows with room left, grouped by how much, the longest waiting first."""

    def __init__(self) -> None:
        self._rooms: list[int] = []
        self._groups: dict[int, deque[Ints]] = {}

    def add(self, room: int, rows: Ints) -> None:
        if room == 0 or len(rows) == 0:
            return
        if room not in self._groups:
            insort(self._rooms, room)
            self._groups[room] = deque()
        self._groups[room].append(rows)

    def tightest(self, length: int) -> int | None:
        index = bisect_left(self._rooms, length)
        return self._rooms[index] if index < len(self._rooms) else None

    def take(self, room: int, at_most: int) -> Ints:
        group = self._groups[room]
        rows = group.popleft()
        if len(rows) > at_most:
            group.appendleft(rows[at_most:])
        if not group:
            del self._groups[room], self._rooms[bisect_left(self._rooms, room)]
        return rows[:at_most]


def assign_rows(lengths: Ints, width: int) -> Ints:
    """The row of each piece: longest first, each into the fullest row that has room for it.

    Pieces of one length are placed together, so the work grows with the number of distinct lengths.
    """
    order = np.argsort(-lengths, kind="stable")
    distinct, counts = np.unique(lengths, return_counts=True)
    assigned = np.empty(len(lengths), np.int64)
    open_rows, row_count, done = _OpenRows(), 0, 0
    for length, left in zip(distinct[::-1].tolist(), counts[::-1].tolist(), strict=True):
        while left:
            found = open_rows.tightest(length)
            room = width if found is None else found
            # A row that took one piece is the tightest for the next, until no more fit.
            each = min(room // length, left)
            if found is None:
                rows = np.arange(row_count, row_count + left // each)
                row_count += len(rows)
            else:
                rows = open_rows.take(room, left // each)
            placed = len(rows) * each
            assigned[order[done : done + placed]] = np.repeat(rows, each)
            open_rows.add(room - each * length, rows)
            done, left = done + placed, left - placed
    return assigned
