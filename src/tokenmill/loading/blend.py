"""The rows and weights that a run draws from, and the order that follows from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from tokenmill.loading.interleaving import LONGEST_RUN
from tokenmill.loading.rows import Rows
from tokenmill.loading.sampler import MixtureSource, Order, continued, continued_by_plan, quotas_of
from tokenmill.loading.state import match_sources

Name = str | None  # None for a dataset that is in no mixture


class Phase(NamedTuple):
    position: int  # of its first row
    weights: Mapping[Name, float]


@dataclass(frozen=True)
class Blend:
    rows: Mapping[Name, Rows]
    weights: Mapping[Name, float]
    phases: Sequence[Phase] = ()  # after the first
    most_rows: Mapping[Name, int] = field(default_factory=dict)

    @property
    def sources(self) -> list[MixtureSource]:
        return [MixtureSource(name, rows.geometry) for name, rows in self.rows.items()]

    def continue_order(
        self, order: Order, step: int, batch_size: int, world_size: int, epochs: int | None
    ) -> tuple[Order, dict[int, Rows]]:
        """Return an order that draws from this blend from `step` on, and the rows by source number."""
        sources, numbers = match_sources(order.sources, self.sources)
        names = dict(zip(numbers, self.rows, strict=True))
        order, by_number = replace(order, sources=sources), range(len(sources))
        phases = {
            position: [weights.get(names[number], 0.0) if number in names else 0.0 for number in by_number]
            for position, weights in [Phase(0, self.weights), *self.phases]
        }
        if self.phases or self.most_rows:
            quotas = quotas_of(sources, epochs or LONGEST_RUN)
            quotas[numbers] = np.minimum(
                quotas[numbers], [self.most_rows.get(name, LONGEST_RUN) for name in self.rows]
            )
            order = continued_by_plan(order, step, phases, quotas, batch_size, world_size)
        else:
            order = continued(order, step, phases[0], batch_size, world_size, epochs)
        return order, {number: self.rows[name] for number, name in names.items()}

    def order_of_rows(self, seed: int) -> tuple[Order, dict[int, Rows]]:
        """Return the shuffled order of a new run, one row a step, and the rows by source number."""
        return self.continue_order(Order(seed=seed, shuffle=True, sources=self.sources), 0, 1, 1, None)
