"""Many requests under way at once, on threads that never hold up the end of the process."""

import contextlib
import os
import queue
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from concurrent.futures import CancelledError, Future
from functools import partial
from typing import Any, Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")

MOST_THREADS = 192
_state = threading.local()


class _Pool:
    """`ThreadPoolExecutor` would wait at exit for every request that was made ahead of need."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = queue.SimpleQueue()
        self._lock, self._threads, self._idle = threading.Lock(), 0, 0

    def submit(self, call: Callable[[], R]) -> Future[R]:
        self._calls.put((future := Future[R](), call))
        with self._lock:
            self._idle -= 1
            if self._idle < 0 and self._threads < MOST_THREADS:
                self._threads, self._idle = self._threads + 1, self._idle + 1
                threading.Thread(target=self._work, name="tokenmill-request", daemon=True).start()
        return future

    def _work(self) -> None:
        _state.is_on = True
        while True:
            future, call = self._calls.get()
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except Exception as error:
                    future.set_exception(error)
            del future, call
            with self._lock:
                self._idle += 1


submit = _Pool().submit


@contextlib.contextmanager
def overlapping(is_on: bool = True) -> Iterator[None]:
    """Within this block, `each` works on its items at once."""
    was_on = getattr(_state, "is_on", False)
    _state.is_on = is_on or was_on
    try:
        yield
    finally:
        _state.is_on = was_on


def each(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Return `function` of each item. Calls may nest, since a caller runs what no thread has begun."""
    items = list(items)
    if len(items) < 2 or not getattr(_state, "is_on", False):
        return list(map(function, items))
    futures = [submit(partial(function, item)) for item in items[1:]]
    try:
        first = function(items[0])
        pairs = zip(futures, items[1:], strict=True)
        return [first, *(function(item) if future.cancel() else future.result() for future, item in pairs)]
    finally:
        for future in futures:
            future.cancel()


class Ahead(Generic[R]):
    """Results that are fetched before they are asked for."""

    def __init__(self) -> None:
        # By process too: a forked child has the parent's futures, but not its threads.
        self._futures: dict[tuple[int, Hashable], Future[R]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Ahead, ()

    def expect(self, calls: Mapping[Any, Callable[[], R]]) -> None:
        """Start those of the calls that are not under way, and forget all others."""
        old, pid = self._futures, os.getpid()
        self._futures = {(pid, key): old.get((pid, key)) or submit(call) for key, call in calls.items()}
        for key in old.keys() - self._futures.keys():
            if key[0] == pid:
                old[key].cancel()

    def result(self, key: Hashable) -> R | None:
        """Wait for a call. None: it was not expected."""
        future = self._futures.get((os.getpid(), key))
        try:
            return future.result() if future else None
        except CancelledError:
            return None
        except Exception:
            self._futures = {}  # so that another attempt asks the server again
            raise
