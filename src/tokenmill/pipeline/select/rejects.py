"""Bad lines: fail on the first, or list them up to a limit."""

import json
import shutil
import tempfile
import weakref
from collections.abc import Iterator

from tokenmill import storage
from tokenmill.errors import TokenmillError
from tokenmill.sources import InputFile
from tokenmill.wording import plural


def read_rejects(path: str) -> Iterator[tuple[int, int, str]]:
    """Yield a unit's rejects: source within its task, line, reason."""
    yield from map(json.loads, storage.read_bytes(path).splitlines())


def describe_reject(source: InputFile, line: int, reason: str) -> str:
    return f"{storage.redact(source.path or source.name)}, line {line}: {reason.rstrip('.')}."


class RejectList:
    def __init__(self, on_error: str, max_rejects: int) -> None:
        self._skips, self.count = on_error == "skip", 0
        self.limit = max_rejects if self._skips else 0
        self._file = tempfile.SpooledTemporaryFile(1 << 20)  # noqa: SIM115
        weakref.finalize(self, self._file.close)

    def add(self, source: InputFile, line: int, reason: str) -> None:
        place = describe_reject(source, line, reason)
        if not self._skips:
            raise TokenmillError(
                f"{place} To leave out bad lines, pass --on-error skip; finished work is kept."
            )
        self.count += 1
        if self.count > self.limit:
            raise TokenmillError(
                f"More than {plural(self.limit, 'line')} {'is' if self.limit == 1 else 'are'} bad, the "
                f"latest being {place} Mend the input or raise --max-rejects; finished work is kept."
            )
        self._file.write(json.dumps({"file": source.name, "line": line, "reason": reason}).encode() + b"\n")

    def write(self, path: str) -> None:
        self._file.seek(0)
        with storage.atomic_write(path) as scratch, open(scratch, "wb") as copy:
            shutil.copyfileobj(self._file, copy)
