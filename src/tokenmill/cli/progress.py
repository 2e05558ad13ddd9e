"""Progress and warnings on stderr: a bar on a terminal, plain lines anywhere else."""

import contextlib
import logging
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any

from tokenmill import progress
from tokenmill.errors import printable
from tokenmill.wording import byte_size

_LINE_SECONDS = 10


def duration(seconds: float) -> str:
    minutes, hours = int(seconds // 60 % 60), int(seconds // 3600)
    return f"{hours}:{minutes:02}:{int(seconds % 60):02}"


class _Lines(progress.Progress):
    """Keeps the figures, and prints them now and then and at the end of each stage."""

    def __init__(self) -> None:
        self._lock, self._stage = threading.Lock(), ""

    def begin(self, stage: str, total_bytes: int | None, most_tokens: int | None = None) -> None:
        self.end()
        self._stage, self._total, self._most_tokens = stage, total_bytes, most_tokens
        self._bytes = self._tokens = self._fresh_tokens = 0
        self._started = self._shown = time.monotonic()

    def advance(self, size: int, tokens: int, *, resumed: bool = False) -> None:
        with self._lock:
            self._bytes, self._tokens = self._bytes + size, self._tokens + tokens
            self._fresh_tokens += 0 if resumed else tokens
            self._show()

    def _share_done(self) -> float | None:
        pairs = ((self._bytes, self._total), (self._tokens, self._most_tokens))
        return max((min(done / whole, 1) for done, whole in pairs if whole), default=None)

    def _figures(self) -> str:
        share, rate = self._share_done(), self._fresh_tokens / max(time.monotonic() - self._started, 1e-3)
        words = [byte_size(self._bytes) + (f" of {byte_size(self._total)}" if self._total else "")]
        if rate:
            words.append(f"{rate / 1e6:.1f}M tokens/s" if rate >= 1e6 else f"{rate:,.0f} tokens/s")
        if rate and share:
            words.append(f"{duration(self._tokens * (1 - share) / share / rate)} left")
        return ", ".join(words)

    def _show(self) -> None:
        if time.monotonic() - self._shown >= _LINE_SECONDS:
            self._shown = time.monotonic()
            self.say(f"{self._stage}: {self._figures()}")

    def end(self) -> None:
        if self._stage and self._bytes:
            self.say(f"{self._stage}: {self._figures()}")
        self._stage = ""

    def say(self, text: str) -> None:
        print(text, file=sys.stderr, flush=True)


class _Bar(_Lines):
    def __init__(self, stack: contextlib.ExitStack) -> None:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn

        super().__init__()
        columns = TextColumn("{task.description}"), BarColumn(20), TextColumn("{task.fields[figures]}")
        self._bar = stack.enter_context(
            Progress(*columns, console=Console(stderr=True), transient=True, refresh_per_second=4)
        )
        self._task: Any = None

    def begin(self, stage: str, total_bytes: int | None, most_tokens: int | None = None) -> None:
        super().begin(stage, total_bytes, most_tokens)
        self._task = self._bar.add_task(stage, total=None if self._share_done() is None else 1, figures="")

    def _show(self) -> None:
        self._bar.update(self._task, completed=self._share_done() or 0, figures=self._figures())

    def end(self) -> None:
        if self._stage:
            self._bar.remove_task(self._task)
        super().end()

    def say(self, text: str) -> None:
        self._bar.console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)


class _Handler(logging.Handler):
    def __init__(self, display: _Lines) -> None:
        super().__init__()
        self._display = display

    def emit(self, record: logging.LogRecord) -> None:
        self._display.say(
            ("Warning: " if record.levelno >= logging.WARNING else "") + printable(record.getMessage())
        )


@contextlib.contextmanager
def showing_progress() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        display = _Bar(stack) if sys.stderr.isatty() else _Lines()
        progress.log.addHandler(handler := _Handler(display))
        progress.log.setLevel(logging.INFO)
        stack.callback(progress.log.removeHandler, handler)
        stack.callback(progress.current.reset, progress.current.set(display))
        try:
            yield
        except KeyboardInterrupt:
            display.say("Interrupted. Finished work is kept: run the same command again to resume.")
            raise
        display.end()
