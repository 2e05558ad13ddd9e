"""Dask's distributed scheduler as an executor."""

import concurrent.futures as futures
import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

from tokenmill import storage
from tokenmill.errors import TokenmillError, import_extra
from tokenmill.pipeline.execution import (
    Execution,
    Runner,
    library_versions,
    lost_worker,
    refuse_other_versions,
)
from tokenmill.pipeline.progress import log

_CONNECT_SECONDS = 15
_LOCAL_WORKER_THREADS = 8


@functools.cache
def _own_versions() -> dict[str, str]:
    return library_versions()


def _on_worker(versions: dict[str, str], function: Callable[..., Any], *arguments: Any) -> Any:
    # Workers may join long after the check at the start.
    refuse_other_versions(versions, _own_versions(), "A worker")
    return function(*arguments)


class _DaskExecutor(futures.Executor):
    def __init__(self, client: Any) -> None:
        self._executor = client.get_executor(pure=False)

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **_: Any) -> futures.Future[Any]:
        return self._executor.submit(_on_worker, _own_versions(), function, *arguments)  # type: ignore[no-any-return]


def _local_client(distributed: Any, cores: int, stack: contextlib.ExitStack) -> Any:
    # Few processes with many threads: each process holds a tokenizer and its caches.
    processes = next(
        count for count in range(-(-cores // _LOCAL_WORKER_THREADS), cores + 1) if cores % count == 0
    )
    cluster = distributed.LocalCluster(
        n_workers=processes,
        threads_per_worker=cores // processes,
        host="127.0.0.1",
        # Even without a dashboard each process serves HTTP, by default on all interfaces.
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        memory_limit=0,
        silence_logs=logging.CRITICAL,
    )
    return stack.enter_context(distributed.Client(stack.enter_context(cluster), set_as_default=False))


def _connect(distributed: Any, address: str, stack: contextlib.ExitStack) -> Any:
    try:
        return stack.enter_context(
            distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
        )
    except (OSError, ValueError) as error:
        raise TokenmillError(
            storage.redact(f"No Dask scheduler answers at {address} ({error}). Check --scheduler.")
        ) from None


@contextlib.contextmanager
def dask_client(execution: Execution) -> Iterator[Any]:
    distributed = import_extra("distributed", "dask", "--executor dask")
    with contextlib.ExitStack() as stack:
        if execution.executor != "dask":
            client = execution.executor
        elif execution.scheduler is None:
            client = _local_client(distributed, execution.cores, stack)
        else:
            client = _connect(distributed, execution.scheduler, stack)
        if not client.nthreads():
            log.warning("The cluster has no workers yet. Waiting for the first.")
            client.wait_for_workers(1)
        try:
            yield client
        except (distributed.KilledWorker, futures.CancelledError) as error:
            raise lost_worker(error) from None


def dask_runner(client: Any, execution: Execution) -> Runner:
    """`--workers` can announce cores that a queue has yet to deliver."""
    return Runner(
        _DaskExecutor(client), max(sum(client.nthreads().values()), execution.workers or 1), in_process=False
    )
