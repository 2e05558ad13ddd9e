"""Where units run: on this process's threads, on a Dask cluster, or on any other executor."""

import concurrent.futures as futures
import contextlib
import importlib.metadata
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tokenmill._version import __version__
from tokenmill.errors import TokenmillError
from tokenmill.pipeline.checkpoint import Shared

T = TypeVar("T")
R = TypeVar("R")

# What decides ids and bytes. They go into the manifest, and workers must have the same.
_LIBRARIES = ("gigatoken", "splintr-rs", "tokenizers", "jinja2", "numpy", "pyarrow", "array-record")
# So that one slow unit does not leave the other workers idle.
LOOKAHEAD = 4


@dataclass(frozen=True)
class Runner:
    executor: futures.Executor
    slots: int  # how many units run at once
    in_process: bool

    def share(self, folder: str, value: T) -> Shared[T]:
        return Shared(value) if self.in_process else Shared.through(folder, value)

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Results in order, with a bounded number in flight. Nothing is still running when it ends."""
        pending: deque[futures.Future[R]] = deque()
        with self.settling(pending):
            for item in items:
                pending.append(self.executor.submit(function, item))
                if len(pending) >= self.slots * LOOKAHEAD:
                    yield pending[0].result()
                    pending.popleft()
            while pending:
                yield pending[0].result()
                pending.popleft()

    @contextlib.contextmanager
    def settling(self, pending: Sequence[futures.Future[Any]]) -> Iterator[None]:
        """On leaving, wait for those that have begun, so that none writes after its folder is gone."""
        wait = True
        try:
            yield
        except KeyboardInterrupt:
            wait = self.in_process
            raise
        except futures.BrokenExecutor as error:
            raise lost_worker(error) from None
        finally:
            # Dask would report a running task as cancelled, and let it run on.
            begun = [item for item in pending if not ((self.in_process or not wait) and item.cancel())]
            if wait:
                futures.wait(begun)


def lost_worker(error: BaseException) -> TokenmillError:
    return TokenmillError(
        f"A worker was lost, perhaps for lack of memory ({type(error).__name__}: {error}). "
        "Finished work is kept: run the same command again."
    )


def library_versions() -> dict[str, str]:
    versions = {"tokenmill": __version__}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def refuse_other_versions(ours: dict[str, str], theirs: dict[str, str], worker: str) -> None:
    for name in sorted(ours.keys() | theirs.keys()):
        if ours.get(name) != theirs.get(name):
            raise TokenmillError(
                f"{worker} has {name} {theirs.get(name, '(none)')}, and the driver has "
                f"{ours.get(name, '(none)')}. "
                "Install the same versions everywhere."
            )
