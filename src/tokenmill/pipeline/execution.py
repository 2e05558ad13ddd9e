"""Where units run: on this process's threads, on a Dask cluster, or on any other executor."""

import concurrent.futures as futures
import contextlib
import importlib.metadata
import os
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from tokenmill import storage
from tokenmill._version import __version__
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.pipeline.values import optional_count
from tokenmill.pipeline.work import Shared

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


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def library_versions() -> dict[str, str]:
    versions = {"tokenmill": __version__}
    for name in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


@dataclass(frozen=True)
class Execution:
    """How to run. None of it changes the result."""

    workers: int | None
    executor: Any
    scheduler: str | None
    work_dir: str | None
    force: bool

    @property
    def cores(self) -> int:
        return self.workers or usable_cores()


def parse_execution(
    workers: int | None, executor: Any, scheduler: str | None, work_dir: storage.PathLike | None, force: bool
) -> Execution:
    if executor not in ("local", "dask") and not hasattr(executor, "submit"):
        raise UsageError(
            "--executor takes local or dask (in Python also a distributed.Client or a "
            f"concurrent.futures.Executor), not {executor!r}."
        )
    if scheduler is not None and executor != "dask":
        raise UsageError("--scheduler is the address of a Dask cluster. Add --executor dask.")
    folder = None if work_dir is None else storage.resolve(work_dir)
    return Execution(optional_count("workers", workers), executor, scheduler, folder, force)


@contextlib.contextmanager
def open_runner(execution: Execution, folders: list[str], files: list[str]) -> Iterator[Runner]:
    """Every worker must see the `folders`, which will be written, and the `files`, which will be read."""
    executor, slots = execution.executor, execution.cores
    if executor == "local":
        # One thread more than cores: at any moment one of them is waiting for the disk.
        with futures.ThreadPoolExecutor(slots + (slots > 1), "tokenmill") as pool:
            yield Runner(pool, slots, in_process=True)
    elif isinstance(executor, futures.Executor):
        in_process = isinstance(executor, futures.ThreadPoolExecutor)
        if not in_process:
            check_workers(lambda *call: {"of the executor": executor.submit(*call).result()}, folders, files)
        yield Runner(executor, slots, in_process)
    else:
        from tokenmill.pipeline.cluster import dask_client, dask_runner

        with dask_client(execution) as client:
            check_workers(client.run, folders, files)
            with dask_runner(client, execution) as runner:
                yield runner


def _look(probes: list[str]) -> tuple[dict[str, str], list[str]]:
    return library_versions(), [path for path in probes if not storage.exists(path)]


def check_workers(run_on_each: Callable[..., dict[str, Any]], folders: list[str], files: list[str]) -> None:
    """Refuse workers that have other libraries, or that do not see what the driver has just written."""
    name = f".{uuid.uuid4().hex}{storage.files.TEMPORARY_SUFFIX}"
    probes = [storage.join(folder, name) for folder in folders]
    try:
        for path in probes:
            storage.write_bytes(path, b"")
        answers = run_on_each(_look, probes + files)
    except (ImportError, futures.BrokenExecutor) as error:
        raise TokenmillError(
            f"The workers cannot run tokenmill ({error}). Install it on each of them."
        ) from None
    finally:
        for path in probes:
            storage.remove(path)
    for worker, (versions, unseen) in answers.items():
        refuse_other_versions(library_versions(), versions, f"The worker {worker}")
        if unseen:
            raise TokenmillError(
                f"The worker {worker} cannot see {storage.redact(unseen[0].rpartition('/')[0])}. "
                "Use a file system that all workers share, or an object store."
            )


def refuse_other_versions(ours: dict[str, str], theirs: dict[str, str], worker: str) -> None:
    for name in sorted(ours.keys() | theirs.keys()):
        if ours.get(name) != theirs.get(name):
            raise TokenmillError(
                f"{worker} has {name} {theirs.get(name, '(none)')}, and the driver has "
                f"{ours.get(name, '(none)')}. "
                "Install the same versions everywhere."
            )
