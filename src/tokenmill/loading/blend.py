"""The rows and weights that a run draws from, and the order that follows from them."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from tokenmill.loading.rows import Rows
from tokenmill.loading.sampler import MixtureSource, Order, continued
from tokenmill.loading.state import match_sources

Name = str | None  # None for a dataset that is in no mixture


@dataclass(frozen=True)
class Blend:
    rows: Mapping[Name, Rows]
    weights: Mapping[Name, float]

    @property
    def sources(self) -> list[MixtureSource]:
        return [MixtureSource(name, rows.geometry) for name, rows in self.rows.items()]

    def continue_order(
        self, order: Order, step: int, batch_size: int, world_size: int, epochs: int | None
    ) -> tuple[Order, dict[int, Rows]]:
        """Return an order that draws from this blend from `step` on, and the rows by source number."""
        sources, numbers = match_sources(order.sources, self.sources)
        names = dict(zip(numbers, self.rows, strict=True))
        weights = [self.weights[names[number]] if number in names else 0.0 for number in range(len(sources))]
        order = continued(replace(order, sources=sources), step, weights, batch_size, world_size, epochs)
        return order, {number: self.rows[name] for number, name in names.items()}

    def order_of_rows(self, seed: int) -> tuple[Order, dict[int, Rows]]:
        """Return the shuffled order of a new run, one row a step, and the rows by source number."""
        return self.continue_order(Order(seed=seed, shuffle=True, sources=self.sources), 0, 1, 1, None)
