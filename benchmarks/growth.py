"""Jobs whose cost could grow faster than they do: many sources, files, documents or bad lines."""

import json
import pickle
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import tokenmill
from benchmarks import harness

_MIXTURE = """
import json, pathlib, sys, tokenmill
paths = sorted(pathlib.Path(sys.argv[1]).iterdir())[: int(sys.argv[2])]
datasets = {path.stem: tokenmill.open(path, seq_len=64, dtype="uint32") for path in paths}
sources = {name: (datasets[name], 1 + number % 9) for number, name in enumerate(datasets)}
loader = tokenmill.Loader(tokenmill.Mixture(sources), 32, epochs=1)
next(iter(loader))
pathlib.Path(sys.argv[3]).write_text(json.dumps(loader.state_dict()))
"""
_SHUFFLED = """
import itertools, sys, tokenmill
for batch in itertools.islice(tokenmill.Loader(tokenmill.open(sys.argv[1]), 32), 200):
    pass
"""
_REFUSED = """
import sys, tokenmill
try:
    tokenmill.build(*sys.argv[1:3], tokenizer=sys.argv[3], on_error="skip", max_rejects=10)
except tokenmill.TokenmillError as error:
    sys.exit("More than 10" not in str(error))
sys.exit(1)
"""
# The kernel refuses any private memory beyond this. Mapped files, which it can drop, do not count.
_CAPPED = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (int(sys.argv.pop(1)),) * 2)
from tokenmill.cli import main; main()
"""


def _python(code: str, *arguments) -> harness.Command:
    return [sys.executable, "-c", code, *arguments]


def _write_numbers(path: Path, count: int) -> Path:
    with path.open("w") as file:
        file.writelines(f'{{"text": "mill {n % (count - 1000)}"}}\n' for n in range(count))
    return path


def _mixtures(scratch: Path, repeats: int) -> dict:
    (folder := scratch / "sources").mkdir()
    for number, rows in enumerate(np.random.default_rng(0).integers(1000, 100_000, 600).tolist()):
        with (folder / f"s{number:03}x.bin").open("wb") as file:
            file.truncate(rows * 65 * 4)
    commands = {str(n): lambda out, n=n: _python(_MIXTURE, folder, n, out / "state") for n in (400, 600)}
    timings = harness.in_turn(commands, scratch, repeats)
    sizes = {n: round((scratch / n / "state").stat().st_size / int(n)) for n in commands}
    return timings | {"state_bytes_a_source": sizes}


def _foreign_parquet(scratch: Path, repeats: int) -> dict:
    """Each file is one row group of 80 MB."""
    ids = np.random.default_rng(0).integers(0, 50_000, 20_000 * 1024).astype(np.int32)
    table = pa.table({"input_ids": pa.ListArray.from_arrays(np.arange(20_001) * 1024, ids)})
    pq.write_table(table, scratch / "one.parquet")
    commands = {}
    for count in (24, 48):
        (folder := scratch / f"files-{count}").mkdir()
        for number in range(count):
            (folder / f"train-{number:05}.parquet").hardlink_to(scratch / "one.parquet")
        commands[str(count)] = lambda out, folder=folder: _python(_SHUFFLED, folder)
    return harness.in_turn(commands, scratch, repeats)


def _bad_lines(tokenizer: str, scratch: Path, repeats: int) -> dict:
    commands = {}
    for count in (11, 300_000):
        (path := scratch / f"{count}.jsonl").write_text('{"text": "good"}\n' + '{"text": bad}\n' * count)
        commands[str(count)] = lambda out, path=path: _python(_REFUSED, path, out, tokenizer)
    return harness.in_turn(commands, scratch, repeats)


def run(tokenizer: str, scratch: Path, repeats: int) -> dict:
    tokenmill.build(_write_numbers(scratch / "in.jsonl", 500_000), scratch / "store", tokenizer=tokenizer)
    return {
        "mixture_sources": _mixtures(scratch, repeats),
        "foreign_parquet_files": _foreign_parquet(scratch, repeats),
        "best_fit_pickle_bytes": len(
            pickle.dumps(tokenmill.open(scratch / "store", seq_len=64, pack="best-fit"))
        ),
        "bad_lines": _bad_lines(tokenizer, scratch, repeats),
    }


def many_documents(tokenizer: str, scratch: Path, repeats: int) -> dict:
    """`--dedup --shuffle` with best-fit. The larger build also runs under a cap that the smaller sets."""
    options = ["--tokenizer", tokenizer, "--dedup", "--shuffle", "--format", "raw", "--seq-len", 1024]
    options += ["--pack", "best-fit"]
    inputs = {f"{n}M": _write_numbers(scratch / f"{n}.jsonl", n * 1_000_000) for n in (2, 20)}
    commands = {
        name: lambda out, path=path: harness.tokenmill("build", path, "-o", out, *options)
        for name, path in inputs.items()
    }
    timings = harness.in_turn(commands, scratch, repeats)
    cap = round(1.5e6 * timings["2M"].peak_mb)
    # Arrow's own allocator reserves a gigabyte at a time, which would count against the cap.
    capped = harness.time_process(
        _python(_CAPPED, cap, "build", inputs["20M"], "-o", scratch / "capped", *options),
        {"ARROW_DEFAULT_MEMORY_POOL": "system"},
    )
    results = [json.loads((scratch / name / "tokenmill.json").read_text()) for name in ("20M", "capped")]
    if results[0]["fingerprint"] != results[1]["fingerprint"]:
        sys.exit("Not reporting: the capped build wrote other rows.")
    return timings | {
        "capped": capped,
        "cap_mb": cap / 1e6,
        "private_ratio": round(timings["20M"].private_mb / timings["2M"].private_mb, 2),
    }
