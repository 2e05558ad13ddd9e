"""`Loader`: one rank's batches, in an order that any number of ranks can continue."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from tokenmill.dataset.columns import Ints
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.loading.collate import EXTRAS, TrainingBatch, read_batch
from tokenmill.loading.dataset import Dataset, rows_of
from tokenmill.loading.mixture import Mixture
from tokenmill.loading.rows import Rows
from tokenmill.loading.sampler import MixtureSource, Order, continued
from tokenmill.loading.state import match_sources, read_state, write_state
from tokenmill.values import check_choice, optional_number, whole_number

T = TypeVar("T")

# Rows are looked up this many at a time, since a look-up costs little more for thousands than for one.
_ROWS_AHEAD = 4096


@dataclass(eq=False)
class RankReader:
    """An order, and the means to read one rank's batches in it. Any thread may call `batch`."""

    order: Order
    data: Mapping[int, Rows]  # by the source's number in the order
    rank: int
    world_size: int
    shift: bool
    extras: tuple[str, ...]
    _ahead: tuple[int, Ints, Ints] | None = None  # a step, and the sources and rows from there on

    def batch(self, step: int, dtype: DTypeLike = np.int32) -> TrainingBatch:
        ahead = self._ahead
        if ahead is None or not 0 <= step - ahead[0] < len(ahead[1]):
            count = max(_ROWS_AHEAD // self.order.paces[-1].batch_size, 1)
            ahead = self._ahead = step, *self.order.rows_of(step, count, self.rank, self.world_size)
        first, sources, rows = ahead
        line = step - first
        return read_batch(
            self.data, sources[line], rows[line], shift=self.shift, extras=self.extras, dtype=dtype
        )


class Loader:
    """Delivers shuffled training batches, and resumes exactly on any number of ranks.

    A batch holds `input_ids` and `labels`: int32 arrays of `[batch_size, seq_len]`, which the caller owns.
    Iterating goes on from the last batch delivered. After the run's last batch, a new loop starts over.

    Args:
        data: A dataset from `tokenmill.open`, or a `Mixture`.
        batch_size: Rows in each batch of this rank.
        seed: Picks the shuffle. It must be the same on every rank.
        rank: This process's data-parallel rank. By default torchrun's `RANK`, else 0.
        world_size: The number of data-parallel ranks. By default torchrun's `WORLD_SIZE`, else 1.
        epochs: How often every row is delivered. By default there is no end.
        shuffle: False keeps each dataset's rows in their stored order.
        shift: False leaves the labels in line with the inputs, for a model that shifts them itself.
        extras: Further keys of a batch: `position_ids`, `segment_ids`, `cu_seqlens`.

    Example:
        loader = tokenmill.Loader(tokenmill.open("data", seq_len=2048), batch_size=8, epochs=1)
        for batch in loader:
            print(batch["input_ids"].shape)
    """

    def __init__(
        self,
        data: Dataset | Mixture,
        batch_size: int,
        *,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        epochs: int | None = None,
        shuffle: bool = True,
        shift: bool = True,
        extras: Iterable[str] = (),
    ) -> None:
        self._batch_size = whole_number("batch_size", batch_size, 1)
        self._epochs = optional_number("epochs", epochs, 1)
        self._inputs = _inputs_of(data)
        names = (extras,) if isinstance(extras, str) else tuple(extras or ())
        _check_extras(names, self._inputs)
        order = Order(seed=whole_number("seed", seed), shuffle=bool(shuffle), sources=self._sources())
        self._reader = RankReader(order, {}, *_find_rank(rank, world_size), bool(shift), names)
        self._continue(order, 0)

    @property
    def step(self) -> int:
        """How many batches have been delivered, which is the number of the next."""
        return self._step

    def batch(self, step: int) -> TrainingBatch:
        """Return this rank's batch at any step, counted from 0. The loader's own place does not move."""
        step = whole_number("step", step)
        if not 0 <= step < self._reader.order.steps:
            raise IndexError(f"step {step:,} is out of range for a run of {self._reader.order.steps:,} steps")
        return self._reader.batch(step)

    def __len__(self) -> int:
        if self._epochs is None:
            raise TypeError("a Loader with epochs=None has no end, and so no length")
        return self._reader.order.steps

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[TrainingBatch]:
        return self._deliver(RankReader.batch)

    def state_dict(self) -> dict[str, Any]:
        """Return the place after the last batch delivered, as plain JSON values.

        It is the same on every rank.
        """
        return write_state(self._reader.order, self._step)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue from a saved state. Ranks, batch size, epochs, weights and sources may have changed."""
        saved, step = read_state(state)
        for key in ("seed", "shuffle"):
            was, now = getattr(saved, key), getattr(self._reader.order, key)
            if was != now:
                raise TokenmillError(
                    f"This state was saved with {key}={was}, and the loader has {key}={now}. "
                    f"Pass {key}={was} to go on in the same order."
                )
        self._continue(saved, step)

    def _sources(self) -> list[MixtureSource]:
        return [MixtureSource(name, rows.geometry) for name, (rows, _) in self._inputs.items()]

    def _continue(self, order: Order, step: int) -> None:
        sources, numbers = match_sources(order.sources, self._sources())
        weights, data = [0.0] * len(sources), {}
        for number, (rows, weight) in zip(numbers, self._inputs.values(), strict=True):
            data[number], weights[number] = rows, weight
        order = continued(
            replace(order, sources=sources),
            step,
            weights,
            self._batch_size,
            self._reader.world_size,
            self._epochs,
        )
        self._reader = replace(self._reader, order=order, data=data, _ahead=None)
        self._step, self._ran_out = step, False

    def _deliver(
        self, fetch: Callable[[RankReader, int], T], offset: int = 0, stride: int = 1
    ) -> Iterator[T]:
        """Yield the step at `offset` of every `stride` steps. They all count as delivered when it is."""
        if self._ran_out:
            self._continue(self._reader.order, 0)

        def batches() -> Iterator[T]:
            while self._step + offset < (steps := self._reader.order.steps):
                batch = fetch(self._reader, self._step + offset)
                self._step = min(self._step + stride, steps)
                # Not only below: a loop that counts to `len(loader)` never asks for one batch more.
                self._ran_out = self._step + offset >= steps
                yield batch
            self._ran_out = True

        return batches()


def _inputs_of(data: Dataset | Mixture) -> dict[str | None, tuple[Rows, float]]:
    if not isinstance(data, Mixture):
        return {None: (rows_of(data, "The dataset"), 1.0)}
    # Sorted, so that ranks agree even if they list the sources in different orders.
    return {name: (rows_of(data.datasets[name], name), data.weights[name]) for name in sorted(data.datasets)}


def _check_extras(extras: tuple[str, ...], inputs: Mapping[str | None, tuple[Rows, float]]) -> None:
    for extra in extras:
        check_choice("Each entry of extras", extra, EXTRAS)
        for name, (rows, _) in inputs.items():
            if not rows.knows_bounds:
                raise UsageError(
                    f"{extra} needs the bounds of documents, and the files of "
                    f"{'the dataset' if name is None else repr(name)} do not keep them. "
                    "Open it with eod=, the id of the separator."
                )


def _find_rank(rank: int | None, world_size: int | None) -> tuple[int, int]:
    launched = _from_environment("WORLD_SIZE")
    if world_size is None:
        world_size = 1 if launched is None else launched
    world_size = whole_number("world_size", world_size, 1)
    if rank is None:
        # The launcher's rank is the data-parallel one only if its world is the data-parallel world.
        rank = 0 if world_size == 1 else _from_environment("RANK") if world_size == launched else None
    if rank is None:
        raise UsageError(f"Pass rank=, this process's place among the {world_size} data-parallel ranks.")
    if whole_number("rank", rank, 0) >= world_size:
        raise UsageError(f"rank must be below world_size, which is {world_size}, not {rank}.")
    return int(rank), world_size


def _from_environment(name: str) -> int | None:
    value = os.environ.get(name, "").strip()
    if value and not value.isdecimal():
        raise UsageError(f"The environment variable {name} must be a whole number, not {value!r}.")
    return int(value) if value else None
