"""Finding, cutting and reading input.

`find_inputs` lists the sources, `cut` turns them into tasks, `units` turns a task into units, and `read`
turns a unit into batches of documents. Only `read` is costly, and it can run anywhere.
"""

from tokenmill.sources.batches import Batch, Reject
from tokenmill.sources.cutting import Task, cut, default_unit_bytes
from tokenmill.sources.finding import find_inputs
from tokenmill.sources.model import FORMATS, Inputs, ReadOptions, Source
from tokenmill.sources.reading import Unit, read, units
from tokenmill.sources.sniffing import Description, describe

__all__ = [
    "FORMATS",
    "Batch",
    "Description",
    "Inputs",
    "ReadOptions",
    "Reject",
    "Source",
    "Task",
    "Unit",
    "cut",
    "default_unit_bytes",
    "describe",
    "find_inputs",
    "read",
    "units",
]
