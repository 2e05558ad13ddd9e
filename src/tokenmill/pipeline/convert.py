"""`tokenmill.convert`: one dataset, or several, to another layout without tokenizing."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tokenmill import storage
from tokenmill.dataset.fingerprint import hash_json
from tokenmill.errors import UsageError
from tokenmill.pipeline.build_spec import BuildSpec
from tokenmill.pipeline.executor import parse_execution
from tokenmill.pipeline.export.driver import export_dataset, likely_files
from tokenmill.pipeline.layout import (
    OutputLayout,
    check_layout,
    check_split_names,
    choose_dtype,
    non_defaults,
    parse_layout,
)
from tokenmill.pipeline.merge.datasets import SourceDatasets, check_sources, merge, open_sources
from tokenmill.pipeline.output_dir import claim, disk_errors, resolve_output
from tokenmill.pipeline.values import Count, either, parse_names
from tokenmill.pipeline.workers import open_runner
from tokenmill.progress import Notices
from tokenmill.storage import PathLike


def convert(
    datasets: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    format: str = "native",
    splits: str | Sequence[str] | None = None,
    tokenizer: PathLike | None = None,
    source_dtype: Any = None,
    source_eod: str | int | None = None,
    seq_len: Count | None = None,
    context_length: Count | None = None,
    row_len: Count | None = None,
    pack: str | None = None,
    remainder: str = "drop",
    overlong: str = "drop",
    shuffle: bool = False,
    seed: int = 0,
    dtype: Any = None,
    shard_tokens: Count | None = None,
    combined: bool = False,
    compression: str | None = None,
    license: str | None = None,
    source_dataset: str | Sequence[str] | None = None,
    workers: int | None = None,
    executor: Any = "local",
    scheduler: str | None = None,
    work_dir: PathLike | None = None,
    force: bool = False,
) -> Mapping[str, Any]:
    """Write the tokens of `datasets` to the folder `out` in another layout, and return its manifest.

    Several datasets are merged split by split, in the order given. Each keyword is the option of
    `tokenmill convert` with the same name. Calling it again resumes an interrupted conversion.
    """
    layout = parse_layout(
        format=format,
        seq_len=either("seq_len", seq_len, "context_length", context_length),
        row_len=row_len,
        pack=pack,
        remainder=remainder,
        overlong=overlong,
        shuffle=shuffle,
        seed=seed,
        dtype=dtype,
        shard_tokens=shard_tokens,
        combined=combined,
        compression=compression,
        license=license,
        source_dataset=source_dataset,
    )
    execution = parse_execution(workers, executor, scheduler, work_dir, force)
    paths = [datasets] if isinstance(datasets, str | os.PathLike) else list(datasets)
    if not paths:
        raise UsageError("Give at least one dataset to convert.")
    with disk_errors(), storage.one_revision():
        folder, wanted = resolve_output(out), parse_names(splits)
        sources = open_sources(paths, wanted, tokenizer, source_dtype, source_eod)
        layout = _inherit(layout, sources)
        names = list(dict.fromkeys(name for dataset in sources.datasets for name in dataset.splits))
        _check(sources, layout, names, folder)
        given = {
            "datasets": [dataset.name for dataset in sources.datasets],
            "splits": wanted and ",".join(wanted),
            "tokenizer": tokenizer and sources.tokenizer and sources.tokenizer.name,
            "source_dtype": source_dtype and sources.opened[0].data.tokens.dtype.name,
            "source_eod": None if source_eod is None else str(source_eod),
        }
        options = {name: value for name, value in given.items() if value} | non_defaults(layout)
        made_from = {name: hash_json(value) for name, value in sources.identity.items()}
        build_spec = BuildSpec("convert", options, made_from, sources.inputs)
        with claim(folder, build_spec, execution, likely_files(layout, names)) as output:
            if output.finished is not None:
                return output.finished
            with open_runner(
                execution, [folder, output.work], [item.folder for item in sources.datasets]
            ) as runner:
                notices = Notices()
                tokenized = merge(runner, output.work, sources, layout, notices)
                notices.add(
                    layout.spec.check_dtype(
                        choose_dtype(layout, tokenized.vocab_size).name, tokenized.vocab_size
                    )
                )
                return export_dataset(runner, output, tokenized, layout, notices)


def _inherit(layout: OutputLayout, sources: SourceDatasets) -> OutputLayout:
    """What was not given is kept from the sources, where they agree on it."""
    lengths = {split.data.seq_len for split in sources.opened}
    if layout.geometry is None and layout.spec.rows == "required" and len(lengths) == 1:
        layout = replace(layout, seq_len=lengths.pop())
    options = [dataset.manifest.options if dataset.manifest else {} for dataset in sources.datasets]
    licenses = {item.get("license") for item in options}
    origins = dict.fromkeys(name for item in options for name in item.get("source_dataset", ()))
    return replace(
        layout,
        license=layout.license or (licenses.pop() if len(licenses) == 1 else None),
        source_dataset=layout.source_dataset or tuple(origins),
    )


def _check(sources: SourceDatasets, layout: OutputLayout, splits: list[str], folder: str) -> None:
    check_layout(layout)
    check_split_names(layout, splits)
    check_sources(sources, layout)
    if sources.tokenizer is not None:
        choose_dtype(layout, sources.tokenizer.vocab_size)
    for dataset in sources.datasets:
        source, out = os.path.realpath(dataset.folder), os.path.realpath(folder)
        if out == source or (dataset.is_whole_folder and out.startswith(source + "/")):
            raise UsageError(
                f"{storage.redact(dataset.folder)} is being read, so it cannot be the output or hold it. "
                "Choose another folder."
            )
