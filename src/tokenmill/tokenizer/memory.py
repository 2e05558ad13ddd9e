"""Keeping the tokenizer libraries' memory in bounds."""

import ctypes
import os

CACHE_BYTES_PER_THREAD = 64 << 20
_SETTLING_BYTES_PER_THREAD = 16 << 20  # of text, after which the rest of a build has taken its memory
_UNMEASURED_BYTES_PER_THREAD = 512 << 20  # of text between reloads, where memory cannot be measured


def give_back() -> None:
    """Return freed memory to the system.

    Parsing a tokenizer.json frees more than it keeps, and glibc holds on to that unless asked.
    """
    trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
    if trim is not None:
        trim(0)


def _private_bytes() -> int | None:
    """Return what this process holds apart from mapped files, where the system tells."""
    try:
        with open("/proc/self/statm") as file:
            _, resident, shared, *_ = map(int, file.read().split())
    except OSError:
        return None
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")


class CacheWatch:
    """gigatoken neither bounds its caches nor tells their size, so the process's growth stands in for it."""

    def __init__(self, *, after_reload: bool = False) -> None:
        # After a reload only the engine has to settle. What it caches meanwhile is not counted.
        self._settling_bytes = _SETTLING_BYTES_PER_THREAD // (2 if after_reload else 1)
        self._threads = 1
        self._text_bytes = 0
        self._settled: int | None = None
        self._batches_over = 0

    def is_full(self, batch_bytes: int, threads: int) -> bool:
        """Call it once a batch."""
        threads = self._threads = max(self._threads, threads)
        self._text_bytes += batch_bytes
        if self._text_bytes < self._settling_bytes * threads:
            return False
        memory = _private_bytes()
        if memory is None:
            return self._text_bytes > _UNMEASURED_BYTES_PER_THREAD * threads
        self._settled = min(self._settled or memory, memory)  # one reading may catch a passing peak
        is_over = memory - self._settled > CACHE_BYTES_PER_THREAD * threads
        self._batches_over = self._batches_over + 1 if is_over else 0
        return self._batches_over > 2 * threads  # batches in flight come and go; a cache stays
