"""Shuffled batches: the Loader against Data Forager, Grain and a bare NumPy gather, on the same files."""

import itertools
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

import tokenmill
from benchmarks import harness

BATCH = 32
SECONDS = 1.5  # for each warm measurement
COLD_SHARE = 0.05  # of the rows: any more, and a reader's own read-ahead has cached the rest
SPARSE_TOKENS = 32 * 10**9
LENGTHS = {"forager": 4096, "arrayrecord": 1024, "native": 4096}

# A reader opens a dataset, and gives a function that starts its shuffled batches and one that gives a row.
Reader = tuple[Callable[[], Iterator], Callable[[int], np.ndarray]]


def _open(folder: Path):
    return tokenmill.open(folder, seq_len=LENGTHS[folder.name])


def _tokenmill(folder: Path) -> Reader:
    dataset = _open(folder)
    return lambda: iter(tokenmill.Loader(dataset, BATCH)), dataset.__getitem__


def _tokenmill_torch(folder: Path) -> Reader:
    from tokenmill.torch import TorchLoader

    dataset = _open(folder)
    return lambda: iter(TorchLoader(tokenmill.Loader(dataset, BATCH))), dataset.__getitem__


def _data_forager(folder: Path) -> Reader:
    from data_forager.datasets.tokens import TokensDataset
    from torch.utils.data import DataLoader

    dataset = TokensDataset.create_from_index_on_filesystem(str(folder / "train"), token_dtype=np.uint32)
    loader = DataLoader(dataset, BATCH, shuffle=True, drop_last=True)
    return lambda: itertools.chain.from_iterable(itertools.repeat(loader)), dataset.__getitem__


def _numpy_gather(folder: Path) -> Reader:
    (path,) = folder.glob("train/tokenized-samples/*.bin")
    rows = np.asarray(np.memmap(path, np.uint32, "r")).reshape(-1, LENGTHS[folder.name])

    def batches() -> Iterator[np.ndarray]:
        for epoch in itertools.count():
            order = np.random.default_rng(epoch).permutation(len(rows))
            for indices in order[: len(rows) // BATCH * BATCH].reshape(-1, BATCH):
                yield rows[indices]

    return batches, rows.__getitem__


def _grain(folder: Path, **read_options: int) -> Reader:
    import grain

    source = grain.sources.ArrayRecordDataSource(sorted(map(str, folder.glob("*.arrayrecord"))))
    rows = grain.MapDataset.source(source).map(lambda record: np.frombuffer(record, np.int32))
    options = grain.ReadOptions(**read_options)
    batches = rows.shuffle(seed=0).repeat().batch(BATCH)
    return lambda: iter(batches.to_iter_dataset(options)), rows.__getitem__


READERS: dict[str, dict[str, Callable[[Path], Reader]]] = {
    "forager": {
        "tokenmill": _tokenmill,
        "tokenmill_torch": _tokenmill_torch,
        "data_forager": _data_forager,
        "numpy_gather": _numpy_gather,
    },
    "arrayrecord": {
        "tokenmill": _tokenmill,
        "grain": _grain,
        "grain_without_threads": partial(_grain, num_threads=0, prefetch_buffer_size=0),
    },
    "native": {"tokenmill": _tokenmill},
}


def _evict(folder: Path) -> None:
    """From the page cache. A host or a disk may still hold the data in a cache of its own."""
    os.sync()
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _fill_cache(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            while file.read(1 << 20):
                pass


def _measure_rates(folder: Path, name: str) -> dict[str, float]:
    """Million tokens a second, cold and then warm."""
    steps_an_epoch = len(_open(folder)) // BATCH
    millions = BATCH * LENGTHS[folder.name] / 1e6
    start_batches, row = READERS[folder.name][name](folder)
    next(start_batches())  # which pays for late imports
    rates = {}
    if hasattr(os, "posix_fadvise"):
        _evict(folder)
        steps, start = max(int(steps_an_epoch * COLD_SHARE), 2), time.perf_counter()
        # A fresh start, or a reader's threads would have read these already.
        for _ in itertools.islice(start_batches(), steps):
            pass
        rates["cold"] = steps * millions / (time.perf_counter() - start)

    batches = start_batches()
    _fill_cache(folder)
    for _ in range(min(steps_an_epoch, 3000)):
        next(batches)
    steps, start = 0, time.perf_counter()
    for _ in batches:
        steps += 1
        if (seconds := time.perf_counter() - start) > SECONDS:
            break
    rates["warm"] = steps * millions / seconds

    ours = _open(folder)
    if not all(np.array_equal(row(index), ours[index]) for index in range(0, len(ours), 97)):
        sys.exit(f"Not reporting: {name} reads other rows than tokenmill.")
    return rates


def _rates_in_turn(folder: Path, repeats: int) -> dict[str, dict[str, float]]:
    """Each reader has a process of its own, since the state of the allocator decides much of its speed."""
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in READERS[folder.name]}
    for _, name in itertools.product(range(repeats), runs):
        command = [sys.executable, "-m", "benchmarks.loading", folder, name]
        done = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{name} on {folder.name} failed:\n{done.stderr[-4000:]}")
        runs[name].append(json.loads(done.stdout.splitlines()[-1]))
    return {
        name: {cache: round(statistics.median(run[cache] for run in rates), 1) for cache in rates[0]}
        for name, rates in runs.items()
    }


_FIRST_BATCH = """
import json, sys, tokenmill
loader = tokenmill.Loader(tokenmill.open(sys.argv[1], seq_len=1024, dtype="uint32"), 32, rank=0, world_size=8)
if sys.argv[2:]:
    loader.load_state_dict(json.loads(sys.argv[2]))
assert next(iter(loader))["labels"].shape == (32, 1024)
"""


def _start_up(folder: Path, repeats: int) -> dict[str, float]:
    """Seconds for a whole process, imports included, on sparse shards of 365M tokens."""
    folder.mkdir(exist_ok=True)
    for number, start in enumerate(range(0, SPARSE_TOKENS, 365_000_000)):
        with (folder / f"train_{number:05}.bin").open("wb") as file:
            file.truncate(4 * min(SPARSE_TOKENS - start, 365_000_000))
    dataset = tokenmill.open(folder, seq_len=1024, dtype="uint32")
    # As if 64 ranks had gone through nine tenths of it.
    state = tokenmill.Loader(dataset, BATCH, rank=0, world_size=64).state_dict()
    state["step"] = int(0.9 * len(dataset)) // (BATCH * 64)
    seconds = {}
    for name, arguments in {"first_batch": [], "deep_resume": [json.dumps(state)]}.items():
        command = [sys.executable, "-c", _FIRST_BATCH, folder, *arguments]
        times = [harness.time_process(command).seconds for _ in range(repeats)]
        seconds[name] = round(statistics.median(times), 3)
    for path in folder.iterdir():  # they would fill any disk that they were copied to
        path.unlink()
    return seconds


def run(corpus: Path, tokenizer: str, scratch: Path, repeats: int) -> dict:
    scratch = scratch.resolve()
    scratch.mkdir(parents=True, exist_ok=True)
    store = scratch / "native"
    harness.time_process(harness.tokenmill("build", corpus, "-o", store, "--tokenizer", tokenizer, "--force"))
    for format in ("forager", "arrayrecord"):
        layout = ["--format", format, "--seq-len", LENGTHS[format], "--force"]
        harness.time_process(harness.tokenmill("convert", store, "-o", scratch / format, *layout))
    rates = {format: _rates_in_turn(scratch / format, repeats) for format in READERS}

    def ratio(format: str, peer: str) -> float:
        return round(rates[format]["tokenmill"]["warm"] / rates[format][peer]["warm"], 2)

    return {
        "tokens": len(_open(store)) * (LENGTHS["native"] + 1),
        "batch": {format: [BATCH, length] for format, length in LENGTHS.items()},
        "million_tokens_per_second": rates,
        "times_data_forager": ratio("forager", "data_forager"),
        "share_of_numpy_gather": ratio("forager", "numpy_gather"),
        "times_grain": ratio("arrayrecord", "grain"),
        "times_grain_without_threads": ratio("arrayrecord", "grain_without_threads"),
        "seconds_on_32b_sparse_tokens": _start_up(scratch / "sparse", repeats),
    }


if __name__ == "__main__":
    print(json.dumps(_measure_rates(Path(sys.argv[1]), sys.argv[2])))
