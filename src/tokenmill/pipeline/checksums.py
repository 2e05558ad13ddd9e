"""Checking the datasets that a command reads against their manifests, so that damage is never passed on."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import accumulate

from tokenmill import progress, storage
from tokenmill.formats.indexes import damaged, wrong_checksum
from tokenmill.pipeline.executor import Runner
from tokenmill.storage import PinnedFile


def _check_range(unit: tuple[PinnedFile, int, int, str]) -> int:
    file, start, size, checksum = unit
    if storage.checksum_range(file, start, size) != checksum:
        raise damaged(file.path, wrong_checksum(start, size))
    return size


def check_files(runner: Runner, files: Iterable[PinnedFile]) -> None:
    """Read every file that has checksums. No record is kept: a resumed run may meet new damage."""
    units = [
        (replace(file, checksums=()), stop - size, size, checksum)
        for file in files
        for (size, checksum), stop in zip(
            file.checksums, accumulate(size for size, _ in file.checksums), strict=True
        )
    ]
    bar = progress.current.get()
    bar.begin("Checking", sum(size for _, _, size, _ in units))
    for size in runner.map(_check_range, units):
        bar.advance(size, 0)
