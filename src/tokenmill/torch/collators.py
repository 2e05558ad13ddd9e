"""Batches of `CausalLMDataset` rows that keep their labels and bounds under the stock collators.

Items alone cannot do that. transformers ignores the bounds in `position_ids` if a batch has the
`attention_mask` that its padding collators add, or if the model keeps a cache, and flash attention reads them
only in a batch of one row. So the dataset puts a `RowCollator` around the collator that it is read for.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import default_collate

from tokenmill.loading import callers
from tokenmill.loading.ranks import process_group

_FLASH_KEYS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


class Row(dict[str, torch.Tensor]):
    """An item of a `CausalLMDataset`."""


def wrap_calling_collator() -> None:
    """Wrap the collator for one loop of the `DataLoader` that is reading. Its own attribute is unchanged."""
    fetcher = callers.calling_fetcher()
    if fetcher is not None and fetcher.auto_collation and not isinstance(fetcher.collate_fn, RowCollator):
        fetcher.collate_fn = RowCollator(fetcher.collate_fn)


@dataclass(frozen=True)
class RowCollator:
    """Stands in for a stock collator. A user's own collator, or own kind of item, is left alone."""

    original: Callable[[Any], Any]

    def __call__(self, rows: Sequence[Any]) -> Any:
        collator, package, name = callers.identify_collator(self.original)
        if not all(isinstance(row, Row) for row in rows):
            return self.original(rows)
        if (package, name) == ("trl", "DataCollatorForLanguageModeling"):
            return collator([_for_trl(row) for row in rows])
        # This one would replace the labels with the inputs.
        relabels = (
            name == "DataCollatorForLanguageModeling" and package == "transformers" and not collator.mlm
        )
        if collator is default_collate:
            return _stack(rows)
        if relabels or (package == "transformers" and name in callers.DICT_COLLATORS):
            return _for_trainer(_stack(rows), getattr(self.original, "signature_columns", None))
        return self.original(rows)


def _bounds(position_ids: torch.Tensor) -> torch.Tensor:
    starts = (position_ids.flatten() == 0).nonzero()[:, 0]
    return torch.cat([starts, starts.new_tensor([position_ids.numel()])]).int()


def _stack(rows: Sequence[Row]) -> dict[str, torch.Tensor]:
    """Every value is a tensor, so that a loop may call `.to(device)` on each."""
    batch: dict[str, torch.Tensor] = default_collate([dict(row) for row in rows])
    if "position_ids" in batch:
        bounds = _bounds(batch["position_ids"])
        longest = bounds.diff().max()
        batch.update(zip(_FLASH_KEYS, (bounds, bounds, longest, longest), strict=True))
        batch["use_cache"] = torch.tensor(False)
    return batch


def _for_trainer(batch: dict[str, torch.Tensor], parameters: Sequence[str] | None) -> dict[str, Any]:
    """Keep what the model's `forward` takes, where `Trainer` has listed its `parameters`."""
    kept = set(batch)
    if parameters is not None:
        if "position_ids" in batch and "position_ids" not in parameters:
            callers.warn(
                "This model takes no position_ids, so the documents of a packed row attend to one another. "
                "To keep them apart, train it on one document a row."
            )
        passes_on = "kwargs" in parameters and "position_ids" in parameters
        kept &= {*parameters, *((*_FLASH_KEYS, "use_cache") if passes_on else ())}
        if torch.cuda.device_count() > 1 and process_group() is None:
            kept -= set(_FLASH_KEYS)  # Trainer then uses DataParallel, which would cut the bounds into parts
    return {key: value if value.ndim else value.item() for key, value in batch.items() if key in kept}


def _for_trl(row: Row) -> dict[str, Any]:
    example: dict[str, Any] = {key: row[key].numpy() for key in ("input_ids", "labels")}
    if "position_ids" in row:
        example["seq_lengths"] = _bounds(row["position_ids"]).diff().tolist()
    return example
