"""Starting the executor that the options ask for, and checking that its workers can do the job."""

import concurrent.futures as futures
import contextlib
import uuid
from collections.abc import Callable, Iterator
from typing import Any

from tokenmill import storage
from tokenmill.errors import TokenmillError
from tokenmill.options import RunOptions
from tokenmill.pipeline.executor import Runner, library_versions, refuse_other_versions


@contextlib.contextmanager
def open_runner(execution: RunOptions, folders: list[str], files: list[str]) -> Iterator[Runner]:
    """Start the executor.

    Every worker must see the `folders`, which will be written, and the `files`, which will be read.
    """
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
        from tokenmill.pipeline.dask import dask_client, dask_runner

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
