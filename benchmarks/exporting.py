"""Writing the trainers' formats, and planning best-fit rows."""

import time
from pathlib import Path

import numpy as np

from benchmarks.harness import in_turn, time_process, tokenmill
from tokenmill.dataset.columns import ArrayColumn, Constant
from tokenmill.dataset.split import Split
from tokenmill.formats import find_dataset, open_split
from tokenmill.packing.best_fit import best_fit

_LAYOUTS = {
    "native": [],
    "forager": ["--seq-len", 4096],
    "raw": [],
    "arrayrecord": ["--seq-len", 1024],
    "megatron": [],
    "llmc": [],
    "datatrove": [],
    "parquet": [],
}
_PLANNED_DOCUMENTS, _ROW = 10_000_000, 2048


def _ratios(timings: dict, base: str) -> dict:
    return timings | {
        "time_ratio": {name: round(item.seconds / timings[base].seconds, 2) for name, item in timings.items()}
    }


def _store(corpus: Path, tokenizer: str, scratch: Path) -> Path:
    time_process(tokenmill("build", corpus, "-o", scratch / "store", "--tokenizer", tokenizer))
    return scratch / "store"


def conversions(corpus: Path, tokenizer: str, scratch: Path, repeats: int) -> dict:
    store = _store(corpus, tokenizer, scratch)
    commands = {
        "copy": lambda out: [
            "sh",
            "-c",
            'cp --reflink=never "$0"/train/*.tokens "$1" && sync "$1"/*',
            store,
            out,
        ]
    }
    for name, layout in (_LAYOUTS | {"raw, shuffled": ["--shuffle"]}).items():
        arguments = ["--format", name.partition(",")[0], *layout]
        commands[name] = lambda out, arguments=arguments: tokenmill("convert", store, "-o", out, *arguments)
    return _ratios(in_turn(commands, scratch, repeats), "copy")


def whole_builds(corpus: Path, tokenizer: str, scratch: Path, repeats: int) -> dict:
    def build(name: str):
        return lambda out: tokenmill(
            "build", corpus, "-o", out, "--tokenizer", tokenizer, "--format", name, *_LAYOUTS[name]
        )

    commands = {name: build(name) for name in ("native", "forager", "raw", "arrayrecord")}
    return _ratios(in_turn(commands, scratch, repeats), "native")


def packing(corpus: Path, tokenizer: str, scratch: Path) -> dict:
    data = open_split(find_dataset(_store(corpus, tokenizer, scratch)), "train").data
    packed, _ = best_fit(data, _ROW, _ROW)
    lengths = np.diff(data.ends.read(0, len(data.ends)), prepend=0)
    ends = np.cumsum(np.random.default_rng(0).choice(lengths, _PLANNED_DOCUMENTS))
    start = time.perf_counter()
    best_fit(Split(tokens=Constant(0, int(ends[-1]), np.dtype("u4")), ends=ArrayColumn(ends)), _ROW, _ROW)
    return {
        "fill": round(len(packed.tokens) / packed.row_count / _ROW, 5),
        "seconds_for_10M_documents": round(time.perf_counter() - start, 1),
    }
