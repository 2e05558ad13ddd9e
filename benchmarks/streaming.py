"""Shuffled rows from a server that delays each request: `stream=True` against LitData."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import tokenmill
from benchmarks import harness

DELAY, BATCHES, ROW_BYTES = 0.05, 1000, 4097 * 4
LITDATA = Path("build/trainers/litgpt/bin/python")  # `make test-trainers` installs it


def _measure(endpoint: str, python: str | Path, reader: str, url: str, batches: int) -> list[float]:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")} | {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "LITDATA_DISABLE_VERSION_CHECK": "1",
        "no_proxy": "127.0.0.1",
    }
    with tempfile.TemporaryDirectory() as cache:
        command = [python, harness.PEERS / "stream_rows.py", reader, url, str(batches), cache]
        first, rate, rows = json.loads(subprocess.check_output(command, env=environment).splitlines()[-1])
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{endpoint}/sent") as reply:
        sent = int(reply.read())
    return [first, rate, sent / 1e6, sent / (rows * ROW_BYTES)]


def run(corpus: Path, tokenizer: str, scratch: Path, repeats: int) -> dict:
    if not LITDATA.exists():
        sys.exit(f"LitData needs an environment of its own. Run `make {LITDATA.parent.parent}/.installed`.")
    bucket = scratch / "bucket"
    tokenmill.build(corpus, bucket / "native", tokenizer=tokenizer)
    for format in ("litdata", "megatron"):
        tokenmill.convert(bucket / "native", bucket / format, format=format)
    server = [sys.executable, "-m", "benchmarks.slow_server", scratch, str(DELAY)]
    with subprocess.Popen(server, stdout=subprocess.PIPE, text=True) as process:
        endpoint = f"http://127.0.0.1:{process.stdout.readline().strip()}"
        readers = {
            "tokenmill, HTTP": (sys.executable, "tokenmill", f"{endpoint}/bucket/native"),
            "tokenmill, S3": (sys.executable, "tokenmill", "s3://bucket/native"),
            "tokenmill, S3, megatron": (sys.executable, "tokenmill", "s3://bucket/megatron"),
            "LitData, S3": (LITDATA, "litdata", "s3://bucket/litdata/train"),
        }
        runs = {name: [] for name in readers}
        try:
            for _ in range(repeats):
                for name, reader in readers.items():
                    until_first = _measure(endpoint, *reader, 1)[2]
                    runs[name].append([until_first, *_measure(endpoint, *reader, BATCHES)])
        finally:
            process.terminate()
    keys = ("mb_for_one_batch", "first_batch_seconds", "rows_a_second", "mb", "bytes_a_byte")
    return {
        name: {key: round(statistics.median(values), 3) for key, *values in zip(keys, *own, strict=True)}
        for name, own in runs.items()
    }
