"""Finding documents that quote a benchmark: `read_benchmarks` makes an index, and its `find` scans texts."""

from tokenmill.decontamination.benchmarks import Benchmarks, read_benchmarks
from tokenmill.decontamination.index import MATCH
