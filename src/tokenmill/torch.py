"""A `Loader`'s batches as PyTorch tensors, read ahead of the training step."""

from collections.abc import Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from tokenmill.errors import TokenmillError, UsageError, import_extra
from tokenmill.loading.loader import Loader, RankReader
from tokenmill.loading.state import read_state
from tokenmill.values import whole_number

if TYPE_CHECKING:
    import torch
else:
    torch = import_extra("torch", "torch", "tokenmill.torch")

__all__ = ["TorchLoader"]

_Tensors = dict[str, torch.Tensor]


class TorchLoader(torch.utils.data.IterableDataset[_Tensors]):
    """Batches of int64 tensors; `cu_seqlens` is int32, as attention kernels want it.

    Iterate over it directly, or give it to torchdata's `StatefulDataLoader` with `batch_size=None`.

    Args:
        loader: Where the batches come from. Its state counts those delivered here, not those read ahead.
        device: Where the tensors are put. By default they stay on the CPU.
        prefetch: How many batches a background thread keeps ready. 0 starts no thread.
        pin_memory: Read into page-locked memory, from which a copy to a GPU does not block. By default,
            whenever `device` is a CUDA one. It has no effect without a GPU.
    """

    def __init__(
        self,
        loader: Loader,
        *,
        device: torch.device | str | int | None = None,
        prefetch: int = 2,
        pin_memory: bool | None = None,
    ) -> None:
        if not isinstance(loader, Loader):
            raise UsageError(f"TorchLoader takes a tokenmill.Loader, not a {type(loader).__name__}.")
        self._loader, self._prefetch = loader, whole_number("prefetch", prefetch, 0)
        self._device = torch.device("cpu" if device is None else device)
        wants_pinning = self._device.type == "cuda" if pin_memory is None else pin_memory
        self._pins = wants_pinning and torch.cuda.is_available()

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[_Tensors]:
        worker = torch.utils.data.get_worker_info()
        if worker is not None:  # a DataLoader asks its workers in turn, and reads ahead by itself
            return self._loader._deliver(self._read, worker.id, worker.num_workers)
        if not self._prefetch:
            return self._loader._deliver(lambda reader, step: self._moved(self._read(reader, step)))
        return self._read_ahead()

    def state_dict(self) -> dict[str, Any]:
        return self._loader.state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._loader.load_state_dict(state)
        worker = torch.utils.data.get_worker_info()
        # Workers stop at different steps, so each would begin the change at another one.
        if (
            worker is not None
            and worker.num_workers > 1
            and read_state(self.state_dict()) != read_state(state)
        ):
            raise TokenmillError(
                "A state saved by several DataLoader workers resumes only with the same data, weights, "
                "epochs, batch size and world size. To change those, save the state with num_workers=0."
            )

    def _read(self, reader: RankReader, step: int) -> _Tensors:
        tensors = {key: torch.from_numpy(values) for key, values in reader.batch(step, np.int64).items()}
        return {key: tensor.pin_memory() for key, tensor in tensors.items()} if self._pins else tensors

    def _moved(self, tensors: _Tensors) -> _Tensors:
        return {key: tensor.to(self._device, non_blocking=self._pins) for key, tensor in tensors.items()}

    def _read_ahead(self) -> Iterator[_Tensors]:
        # A new thread starts on GPU 0, and pinning there would cost every rank a context on it.
        gpu = self._device.index if self._device.type == "cuda" else None
        gpu = torch.cuda.current_device() if self._pins and gpu is None else gpu
        pool = ThreadPoolExecutor(1, "tokenmill", partial(torch.cuda.set_device, gpu) if self._pins else None)
        pending: dict[tuple[RankReader, int], Future[_Tensors]] = {}

        def fetch(reader: RankReader, step: int) -> _Tensors:
            nonlocal pending
            wanted = [
                (reader, later) for later in range(step, min(step + 1 + self._prefetch, reader.order.steps))
            ]
            pending = {key: pending.get(key) or pool.submit(self._read, *key) for key in wanted}
            return self._moved(pending.pop((reader, step)).result())

        def until_closed(batches: Iterator[_Tensors]) -> Iterator[_Tensors]:
            try:
                yield from batches
            finally:
                pool.shutdown(wait=False, cancel_futures=True)

        return until_closed(self._loader._deliver(fetch))
