"""The options that `build` and `convert` share."""

from typing import Annotated, Any

import typer

INPUT, SPLITS, TOKENS, CHAT = "Reading the input", "Splits and selection", "Tokenizing", "Conversations"
LAYOUT, CARD, RUNNING, SOURCE = "Layout", "Dataset card", "Running", "Reading the source"


def option(panel: str | None, help: str, *names: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, rich_help_panel=panel)


Out = Annotated[
    str | None,
    option(
        None,
        "The dataset's folder, or an s3:// URL.",
        "-o",
        "--out",
        "--output-dir",
        "--output",
        metavar="OUT",
    ),
]
Format = Annotated[
    str,
    option(
        None,
        "native (tokenmill's own; any length at load), forager, raw, arrayrecord, megatron, llmc, "
        "datatrove or parquet.",
        metavar="NAME",
    ),
]
SeqLen = Annotated[
    str | None,
    option(
        LAYOUT,
        "The trainer's length T. Rows hold T or T+1 tokens, as the format's reader expects.",
        "--seq-len",
        "--context-length",
        metavar="T",
    ),
]
RowLen = Annotated[str | None, option(LAYOUT, "The stored width of a row, outright.", metavar="N")]
Pack = Annotated[
    str | None,
    option(
        LAYOUT,
        "concat joins documents and cuts rows. best-fit keeps them whole and pads; it is the default "
        "for conversations.",
        metavar="HOW",
    ),
]
Remainder = Annotated[str, option(LAYOUT, "drop or pad the last partial row of a split.", metavar="HOW")]
Overlong = Annotated[
    str,
    option(CHAT, "Under best-fit, a conversation longer than a row: drop, truncate or fail.", metavar="HOW"),
]
Shuffle = Annotated[bool, option(LAYOUT, "Shuffle the documents of each split.", "--shuffle")]
Seed = Annotated[int, option(LAYOUT, "The seed of --shuffle.", metavar="N")]
Dtype = Annotated[
    str | None, option(LAYOUT, "uint16, uint32 or int32. Default: the format's convention.", metavar="TYPE")
]
ShardTokens = Annotated[str | None, option(LAYOUT, "Tokens in each file, such as 100M.", metavar="N")]
Combined = Annotated[bool, option(LAYOUT, "Add a split, combined, that holds all the others.", "--combined")]
Compression = Annotated[str | None, option(LAYOUT, "zstd, for arrayrecord and parquet.", metavar="CODEC")]
License = Annotated[str | None, option(CARD, "The data's licence, such as odc-by.", metavar="ID")]
SourceDataset = Annotated[
    list[str] | None, option(CARD, "The Hub dataset that the text came from. Can be repeated.", metavar="ID")
]
Workers = Annotated[int | None, option(RUNNING, "How many cores to use. Default: all.", metavar="N")]
Executor = Annotated[str, option(RUNNING, "local, or dask for a cluster.", metavar="NAME")]
Scheduler = Annotated[
    str | None, option(RUNNING, "A Dask scheduler. Default: start a local cluster.", metavar="ADDRESS")
]
WorkDir = Annotated[
    str | None, option(RUNNING, "Where unfinished work is kept. Default: inside OUT.", metavar="DIR")
]
Force = Annotated[bool, option(RUNNING, "Replace what tokenmill wrote in OUT before.", "--force")]
Json = Annotated[bool, option(RUNNING, "Print the result as JSON.", "--json")]
