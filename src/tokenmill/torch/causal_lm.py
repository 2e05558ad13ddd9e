"""`CausalLMDataset`: rows as Hugging Face models take them, for trainers that sample by themselves."""

import operator
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn, SupportsIndex

import numpy as np
import torch

from tokenmill.dataset.columns import Array, Ints, for_groups
from tokenmill.errors import UsageError
from tokenmill.loading import callers, pitfalls
from tokenmill.loading.collate import IGNORED, running_positions
from tokenmill.loading.dataset import Dataset
from tokenmill.loading.mixture import Mixture, blend_of, count_tokens
from tokenmill.loading.rank_reader import batches_ahead
from tokenmill.loading.rows import Rows
from tokenmill.storage import overlap
from tokenmill.torch.collators import Row, wrap_calling_collator
from tokenmill.values import Count, whole_number


class _TakenBySFTTrainer:
    """What TRL's `SFTTrainer` asks of a dataset. It takes only `datasets.Dataset`, so to it this is one."""

    _seq_len: int
    format: Mapping[str, Any] = {"type": None}
    column_names = ("input_ids", "labels")

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return sys.modules["datasets"].Dataset if callers.is_asked_by_sft_trainer() else type(self)

    def map(self, function: Callable[..., Any], **options: Any) -> Any:
        kept = options.get("fn_kwargs", {}).get("sl")  # of the rows that it truncates
        if not callers.is_asked_by_sft_trainer() or not isinstance(kept, slice):
            self._refuse()
        if (length := len(range(self._seq_len)[kept])) < self._seq_len:
            raise UsageError(
                f"SFTTrainer would cut these rows of {self._seq_len:,} tokens to {length:,}, and lose the "
                "rest. Pass max_length=None to SFTConfig."
            )
        return self

    def filter(self, function: Callable[..., Any], **options: Any) -> Any:
        # It looks for rows without a label, which add nothing to its loss either way.
        return self if callers.is_asked_by_sft_trainer() else self._refuse()

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise UsageError(
            "The rows of a CausalLMDataset are final: they cannot be mapped, filtered, packed or reordered. "
            "Under SFTTrainer, leave packing and shuffle_dataset off: the trainer shuffles in any case."
        )

    select_columns = shuffle = _refuse


class CausalLMDataset(_TakenBySFTTrainer, torch.utils.data.Dataset[Row]):
    """A map-style dataset for `Trainer`, `SFTTrainer`, accelerate, Lightning and `DataLoader`.

    They shuffle, shard and resume it by their own means. An item holds `input_ids` and unshifted `labels`,
    and `position_ids` where documents are kept apart: in best-fit rows and in conversations.

    Args:
        dataset_or_mixture: A dataset from `tokenmill.open`, or a `Mixture`.
        tokens: How many tokens one pass holds, such as `"2B"`. The items are then the first rows that a
            `Loader` gives. A mixture needs it. By default they are a dataset's rows, in their stored order.
        seed: With `tokens`, picks the rows and their order. It must be the same on every rank.

    Example:
        chats = tokenmill.open("chats", seq_len=2048, pack="best-fit")
        Trainer(model, arguments, train_dataset=CausalLMDataset(chats)).train()
    """

    def __init__(
        self, dataset_or_mixture: Dataset | Mixture, tokens: Count | None = None, seed: int = 0
    ) -> None:
        blend = blend_of(dataset_or_mixture)
        order, self._data = blend.order_of_rows(whole_number("seed", seed))
        geometries = [rows.geometry for rows in self._data.values()]
        self._seq_len = geometries[0].seq_len
        if tokens is not None:
            self._length = -(-count_tokens("tokens", tokens) // self._seq_len)
        elif isinstance(dataset_or_mixture, Mixture):
            raise UsageError("A mixture has no length of its own. Pass tokens=, such as tokens='2B'.")
        else:
            self._length = geometries[0].rows
        self._order = None if tokens is None else order
        if self._length > order.end:
            pitfalls.warn_of_lost_phases(blend, order)
            raise UsageError(
                f"Within max_epochs this mixture holds only {order.end * self._seq_len:,} tokens. "
                "Lower tokens=, or raise max_epochs."
            )
        self._is_streamed = any(rows.is_streamed for rows in self._data.values())
        self._ahead, self._last_start, self._last_stride = overlap.Ahead[dict[str, Array]](), 0, 0
        self._has_phases = any(phase.position < self._length for phase in blend.phases)
        if tokens is None:
            self._has_phases = self._data[0].has_phases
        else:
            pitfalls.warn_of_shuffled_phases(blend, "Give it to CausalLMDataset alone, without tokens=.")
        # The last token of a whole document ends an answer, so there the spare token of a row is kept.
        widths = [rows.geometry.row_len for rows in self._data.values() if _keeps_documents_apart(rows)]
        self._has_bounds, self._width = bool(widths), max(widths, default=self._seq_len)
        for name, rows in blend.rows.items():
            if rows.data.mask is not None and not rows.is_packed:
                callers.warn(
                    f"The conversations of {'this dataset' if name is None else repr(name)} are cut wherever "
                    "a row ends, so some answers lose their questions. To keep them whole, open a store with "
                    "pack='best-fit', or build with --pack best-fit."
                )

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Row]:
        return (self[index] for index in range(self._length))

    def __getitem__(self, index: SupportsIndex) -> Row:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[SupportsIndex]) -> list[Row]:
        wrap_calling_collator()
        positions = np.array([operator.index(index) for index in indices], np.int64)
        if (outside := positions[(positions < -self._length) | (positions >= self._length)]).size:
            raise IndexError(f"index {outside[0]:,} is out of range for {self._length:,} items")
        positions %= self._length
        if self._has_phases:
            _refuse_shuffling(positions)
        batch = self._fetch(positions) if self._is_streamed and len(positions) else self._read(positions)
        tensors = {key: torch.from_numpy(values) for key, values in batch.items()}
        return [Row({key: values[line] for key, values in tensors.items()}) for line in range(len(positions))]

    def _fetch(self, positions: Ints) -> dict[str, Array]:
        """Fetch the next batches too, where each has followed the last by the same stride."""
        stride = int(positions[0]) - self._last_start
        is_steady = stride == self._last_stride > 0
        self._last_start, self._last_stride = int(positions[0]), stride
        coming = [positions + stride * step for step in range(1 + is_steady * batches_ahead(len(positions)))]
        self._ahead.expect(
            {own.tobytes(): partial(self._read, own) for own in coming if own.max() < self._length}
        )
        batch = self._ahead.result(positions.tobytes()) or self._read(positions)
        return {key: values.copy() for key, values in batch.items()}  # it may be asked for again

    def _read(self, positions: Ints) -> dict[str, Array]:
        sources, rows = (
            self._order.locate(positions) if self._order else (np.zeros_like(positions), positions)
        )
        shape = len(rows), self._width
        ids, untrained, begins = np.empty(shape, np.int64), np.ones(shape, bool), np.zeros(shape, bool)

        def fill(source: int, chosen: Ints) -> None:
            data = self._data[source]
            places = data.locate(rows[chosen])
            tokens = data.tokens(places)
            apart = data.beginnings(places, tokens) if _keeps_documents_apart(data) else None
            left_out = np.zeros(tokens.shape, bool)
            for flags in (data.padding(places), data.masked(places), apart):
                if flags is not None:
                    left_out |= flags
            width = min(self._width, tokens.shape[1])  # a mixture's rows may differ by the spare token
            ids[chosen, :width], ids[chosen, width:] = tokens[:, :width], data.pad
            untrained[chosen, :width] = left_out[:, :width]
            if apart is not None:
                begins[chosen, :width] = apart[:, :width]

        for_groups(fill, sources)
        batch = {"input_ids": ids, "labels": np.where(untrained, IGNORED, ids)}
        if self._has_bounds:
            begins[:, 0] = True
            # The spare token is only a label, so it need not take a position that the model may lack.
            batch["position_ids"] = np.minimum(running_positions(begins, np.int64), self._seq_len - 1)
        return batch


def _keeps_documents_apart(rows: Rows) -> bool:
    return rows.data.row_ends is not None or (rows.data.mask is not None and rows.knows_bounds)


def _refuse_shuffling(positions: Ints) -> None:
    """Stop a loop that keeps going back. One step back is allowed: accelerate fills its last batch so."""
    if (fetcher := callers.calling_fetcher()) is None:
        return
    last, steps_back = getattr(fetcher, "_tokenmill_seen", (-1, 0))
    steps_back += int(np.count_nonzero(np.diff(positions, prepend=last) < 0))
    fetcher._tokenmill_seen = int(positions[-1]), steps_back
    if steps_back > 1:
        raise UsageError(
            "This mixture has phases, which shuffling would undo, and its rows are shuffled already. Pass "
            "train_sampling_strategy='sequential' to TrainingArguments, or shuffle=False to the DataLoader."
        )
