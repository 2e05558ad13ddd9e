"""The commands that write a dataset."""

from typing import Annotated, Any

import typer

from tokenmill.cli import options as shared
from tokenmill.cli.options import CHAT, INPUT, RUNNING, SOURCE, SPLITS, TOKENS, option

_Text = str | None


def build(
    tokenizer: Annotated[
        str,
        option(
            None,
            "A Hub id, a folder, a tokenizer.json, or a bundled name: qwen3, gemma4, cl100k_base…",
            metavar="NAME",
        ),
    ],
    inputs: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[NAME=]INPUT...",
            help="Files, folders, globs, URLs, or - for standard input. NAME= names the split.",
        ),
    ] = None,
    out: shared.Out = None,
    format: shared.Format = "native",
    seq_len: shared.SeqLen = None,
    row_len: shared.RowLen = None,
    pack: shared.Pack = None,
    remainder: shared.Remainder = "drop",
    shuffle: shared.Shuffle = False,
    seed: shared.Seed = 0,
    dtype: shared.Dtype = None,
    shard_tokens: shared.ShardTokens = None,
    combined: shared.Combined = False,
    compression: shared.Compression = None,
    text_field: Annotated[
        _Text,
        option(
            INPUT,
            "The field with the text: a.b if nested, a,b if files differ. Default: text.",
            metavar="FIELD",
        ),
    ] = None,
    input_format: Annotated[
        _Text,
        option(INPUT, "jsonl, json, csv, tsv, parquet, arrow or text, if it cannot be told.", metavar="NAME"),
    ] = None,
    encoding: Annotated[
        _Text, option(INPUT, "For text that is not UTF-8, such as cp1252.", metavar="NAME")
    ] = None,
    text_delimiter: Annotated[
        _Text,
        option(INPUT, "What separates documents in a text file. Default: a file is one.", metavar="TEXT"),
    ] = None,
    max_document_bytes: Annotated[
        str, option(INPUT, "A longer document is a bad line.", metavar="N")
    ] = "256M",
    on_error: Annotated[
        str, option(INPUT, "fail at a bad line, or skip it and list it in OUT/rejects.jsonl.", metavar="HOW")
    ] = "fail",
    max_rejects: Annotated[str, option(INPUT, "Fail after skipping this many.", metavar="N")] = "10K",
    splits_dir: Annotated[
        _Text, option(SPLITS, "A folder of train.*, val.* and test.*, in place of INPUT.", metavar="DIR")
    ] = None,
    splits: Annotated[
        _Text, option(SPLITS, "Which of them to build, such as train,val.", metavar="NAMES")
    ] = None,
    split_ratios: Annotated[
        _Text, option(SPLITS, "Deal documents out by their content: train=0.98,val=0.02.", metavar="SHARES")
    ] = None,
    split_seed: Annotated[int, option(SPLITS, "The seed of --split-ratios.", metavar="N")] = 0,
    max_tokens: Annotated[_Text, option(SPLITS, "Stop at 32B, or at train=32B,val=10M.", metavar="N")] = None,
    dedup: Annotated[bool, option(SPLITS, "Keep only the first of identical documents.", "--dedup")] = False,
    eod: Annotated[
        str,
        option(
            TOKENS,
            "The separator after each document: auto, eos, pad, none, an id or a token.",
            "--eod",
            "--eod-token",
            metavar="TOKEN",
        ),
    ] = "auto",
    bos: Annotated[bool, option(TOKENS, "Put a BOS token before each document.", "--bos")] = False,
    special_tokens: Annotated[
        str, option(TOKENS, "Text that spells a control token: parse it, or keep it as text.", metavar="HOW")
    ] = "parse",
    engine: Annotated[
        str,
        option(
            TOKENS, "auto takes the fastest that agrees with the reference; or reference.", metavar="NAME"
        ),
    ] = "auto",
    check: Annotated[
        str, option(TOKENS, "Compare a sample with the reference, or the full input.", metavar="HOW")
    ] = "sample",
    chat_template: Annotated[
        _Text, option(CHAT, "A built-in name or a Jinja file. Default: the tokenizer's.", metavar="NAME")
    ] = None,
    train_on: Annotated[
        str, option(CHAT, "Every assistant turn, the last one, or all tokens.", metavar="TURNS")
    ] = "assistant",
    overlong: shared.Overlong = "drop",
    license: shared.License = None,
    source_dataset: shared.SourceDataset = None,
    dry_run: Annotated[
        bool, option(RUNNING, "Show what would be done, estimate its cost, and write nothing.", "--dry-run")
    ] = False,
    force: shared.Force = False,
    workers: shared.Workers = None,
    executor: shared.Executor = "local",
    scheduler: shared.Scheduler = None,
    work_dir: shared.WorkDir = None,
    keep_store: Annotated[
        _Text, option(RUNNING, "Also keep the native dataset here, to convert later.", metavar="DIR")
    ] = None,
    json: shared.Json = False,
) -> None:
    """Tokenize text or conversations into a dataset.

    If it is interrupted, run the same command again and it resumes.
    """
    arguments = dict(locals())
    from tokenmill.sources.arguments import CommandLine

    _run("build", arguments | {"inputs": inputs and CommandLine(inputs)})


def convert(
    datasets: Annotated[
        list[str],
        typer.Argument(metavar="DATASET...", help="Datasets, tokenmill's or others'. Several are merged."),
    ],
    out: shared.Out = None,
    format: shared.Format = "native",
    seq_len: shared.SeqLen = None,
    row_len: shared.RowLen = None,
    pack: shared.Pack = None,
    remainder: shared.Remainder = "drop",
    shuffle: shared.Shuffle = False,
    seed: shared.Seed = 0,
    dtype: shared.Dtype = None,
    shard_tokens: shared.ShardTokens = None,
    combined: shared.Combined = False,
    compression: shared.Compression = None,
    splits: Annotated[
        _Text, option(SOURCE, "Which splits to convert, such as train,val. Default: all.", metavar="NAMES")
    ] = None,
    tokenizer: Annotated[
        _Text, option(SOURCE, "The tokenizer of someone else's files.", metavar="NAME")
    ] = None,
    source_dtype: Annotated[
        _Text, option(SOURCE, "Their token type, if the bytes do not settle it.", metavar="TYPE")
    ] = None,
    source_eod: Annotated[_Text, option(SOURCE, "Their separator: an id, or none.", metavar="ID")] = None,
    overlong: shared.Overlong = "drop",
    license: shared.License = None,
    source_dataset: shared.SourceDataset = None,
    force: shared.Force = False,
    workers: shared.Workers = None,
    executor: shared.Executor = "local",
    scheduler: shared.Scheduler = None,
    work_dir: shared.WorkDir = None,
    json: shared.Json = False,
) -> None:
    """Rewrite a dataset in another format or layout, without tokenizing again."""
    _run("convert", locals())


def _run(function: str, arguments: dict[str, Any]) -> None:
    """Every option but `--json` is a keyword of the function with the command's name."""
    import json

    import tokenmill
    from tokenmill.cli import summary
    from tokenmill.cli.progress import showing_progress

    keywords = {name: value for name, value in arguments.items() if name != "json"}
    with showing_progress():
        result = getattr(tokenmill, function)(**keywords)
    if arguments["json"]:
        print(json.dumps(dict(result), indent=1))
    elif arguments.get("dry_run"):
        summary.print_dry_run(result)
    else:
        summary.print_summary(result, arguments["out"])
