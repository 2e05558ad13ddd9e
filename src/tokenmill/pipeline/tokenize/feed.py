"""The first stage as the driver sees it: tasks go out in order, and their records come back in order."""

import concurrent.futures as futures
import contextlib
import functools
import queue
import threading
import uuid
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from tokenmill import progress, storage
from tokenmill.options import usable_cores
from tokenmill.pipeline.executor import LOOKAHEAD, Runner
from tokenmill.pipeline.select.ledger import UnitRecord
from tokenmill.pipeline.select.selection import Selection
from tokenmill.pipeline.tokenize.worker import TokenizeJob, run_task, task_records
from tokenmill.sources import Task


class _Stop:
    """Tells the tasks of one split to give up: by an event in this process, by a file in others."""

    def __init__(self, job: TokenizeJob, runner: Runner) -> None:
        self.event = threading.Event()
        self.path = None if runner.in_process else storage.join(job.folder, f"stop.{uuid.uuid4().hex}")

    def set(self) -> None:
        if not self.event.is_set():
            self.event.set()
            if self.path:
                storage.write_bytes(self.path, b"", durable=False)


@dataclass(frozen=True)
class _PendingTask:
    task: Task
    future: futures.Future[Any]
    results: queue.SimpleQueue[UnitRecord | Exception | None]  # None ends them

    def records(self) -> Iterator[UnitRecord]:
        while (result := self.results.get()) is not None:
            if isinstance(result, Exception):
                raise result
            yield result
        self.future.result()


class _Feeder:
    def __init__(self, runner: Runner, job: TokenizeJob, selection: Selection) -> None:
        self._runner, self._job, self._selection = runner, job, selection
        self._progress = progress.current.get()
        self._stops: dict[str, _Stop] = {}
        self._pending: deque[_PendingTask] = deque()
        self._bytes = self._tokens = 0  # taken so far, for the rate of one to the other
        self.running: deque[futures.Future[Any]] = deque()
        self.resumed = 0

    def _launch(self, task: Task) -> None:
        results: queue.SimpleQueue[UnitRecord | Exception | None] = queue.SimpleQueue()

        def emit(result: UnitRecord | Exception) -> None:
            if isinstance(result, UnitRecord):
                self._progress.advance(result.size, result.tokens, resumed=result.resumed)
            results.put(result)

        def on_done(future: futures.Future[Any]) -> None:
            for result in [] if future.cancelled() or future.exception() else future.result():
                emit(result)
            results.put(None)

        job, runner = self._job, self._runner
        if task.split not in self._stops:
            self._stops[task.split] = _Stop(job, runner)
        stop = self._stops[task.split]
        # Duplicates and other splits' documents take no room, so then only the driver knows when to stop.
        most_tokens = (
            None
            if job.config.options.dedup or job.config.options.split_ratios
            else self._selection.remaining_tokens(task.split)
        )
        if stop.path is None:
            future = runner.executor.submit(run_task, job, task, most_tokens, stop.event.is_set, emit)
        else:
            future = runner.executor.submit(
                run_task, job, task, most_tokens, functools.partial(storage.exists, stop.path)
            )
        future.add_done_callback(on_done)
        self._pending.append(_PendingTask(task, future, results))
        while self.running and self.running[0].done():
            self.running.popleft()
        self.running.append(future)

    def _has_place_for(self, task: Task) -> bool:
        if len(self._pending) >= self._runner.slots * LOOKAHEAD:
            return False
        remaining_tokens = self._selection.remaining_tokens(task.split)
        if remaining_tokens is None:
            return True
        # Under a budget, fetch only what is likely to be used. Text has fewer tokens than bytes.
        rate = self._tokens / self._bytes if self._bytes else 0.5
        ahead = [pending.task.size for pending in self._pending if pending.task.split == task.split]
        return not ahead or sum(ahead) * rate < remaining_tokens

    def _take_first(self) -> None:
        pending = self._pending.popleft()
        split = pending.task.split
        for record in pending.records() if self._selection.wants(split) else ():
            self._take(pending.task, record)
            if not self._selection.wants(split):
                self._stops[split].set()
                break

    def _take(self, task: Task, record: UnitRecord) -> None:
        self._selection.take(task, record)
        if record.fault and self._selection.wants(task.split):
            raise record.fault
        self._bytes, self._tokens = self._bytes + record.size, self._tokens + record.tokens
        self.resumed += record.resumed

    def _read_here(self, task: Task) -> None:
        """Ctrl-C wakes no other thread from a silent pipe, and a database cursor works in no other."""
        job, stop = replace(self._job, threads=self._job.threads or usable_cores()), threading.Event()
        with contextlib.closing(task_records(job, task, stop.is_set)) as records:
            try:
                while self._selection.wants(task.split) and (record := next(records, None)):
                    self._progress.advance(record.size, record.tokens, resumed=record.resumed)
                    self._take(task, record)
            finally:
                stop.set()

    def run(self, tasks: Iterable[Task]) -> None:
        tasks = iter(tasks)
        while True:
            try:
                task = next(tasks)
            except StopIteration:
                break
            except Exception:
                # An unreadable file counts only if the budget reaches it.
                self._drain()
                raise
            if not task.portable:
                self._drain()
                self._read_here(task)
                continue
            while not self._has_place_for(task):
                self._take_first()
            if self._selection.wants(task.split):
                self._launch(task)
        self._drain()

    def _drain(self) -> None:
        while self._pending:
            self._take_first()

    def stop(self) -> None:
        for stop in self._stops.values():
            stop.event.set() if all(future.done() for future in self.running) else stop.set()


def feed(runner: Runner, job: TokenizeJob, tasks: Iterable[Task], selection: Selection) -> int:
    """Tokenize until the input or the budget ends. Returns how many units an earlier run had finished."""
    feeder = _Feeder(runner, job, selection)
    with runner.settling(feeder.running):
        try:
            feeder.run(tasks)
        finally:
            feeder.stop()
    return feeder.resumed
