"""Files on a local disk or behind an fsspec URL, through one set of functions.

A path is a `str`: absolute where it is local, else a URL.
"""

from tokenmill.storage.files import (
    FileInfo,
    duplicate,
    exists,
    glob,
    info,
    list_files,
    open_read,
    publish,
    read_bytes,
    read_into,
    read_range,
    remove,
    remove_tree,
    write_bytes,
)
from tokenmill.storage.paths import PathLike, is_remote, join, redact, resolve
from tokenmill.storage.remote import one_revision

__all__ = [
    "FileInfo",
    "PathLike",
    "duplicate",
    "exists",
    "glob",
    "info",
    "is_remote",
    "join",
    "list_files",
    "one_revision",
    "open_read",
    "publish",
    "read_bytes",
    "read_into",
    "read_range",
    "redact",
    "remove",
    "remove_tree",
    "resolve",
    "write_bytes",
]
