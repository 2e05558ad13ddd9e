"""`tokenmill.build`: text to a dataset."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

from tokenmill import sources, storage
from tokenmill import tokenizer as tokenizers
from tokenmill.dataset.manifest import Manifest
from tokenmill.errors import UsageError
from tokenmill.pipeline.dry_run import dry_run as estimate
from tokenmill.pipeline.dry_run import warn_of_little_disk
from tokenmill.pipeline.executor import RunOptions, parse_execution
from tokenmill.pipeline.export.driver import export_dataset, likely_files
from tokenmill.pipeline.layout import OutputLayout, check_layout, parse_layout
from tokenmill.pipeline.options import parse_options
from tokenmill.pipeline.output_dir import claim, disk_errors, own_paths, resolve_output
from tokenmill.pipeline.tokenize.driver import tokenize
from tokenmill.pipeline.tokenize.plan import BuildPlan, plan_build
from tokenmill.pipeline.values import Count, either, parse_names
from tokenmill.pipeline.workers import open_runner
from tokenmill.progress import Notices, log
from tokenmill.storage import PathLike


def build(
    inputs: Any = None,
    out: PathLike | None = None,
    *,
    tokenizer: PathLike,
    eod: str | int | None = "auto",
    eod_token: str | int | None = None,
    bos: bool = False,
    special_tokens: str = "parse",
    engine: str = "auto",
    check: str = "sample",
    text_field: str | None = None,
    input_format: str | None = None,
    encoding: str | None = None,
    text_delimiter: str | None = None,
    max_document_bytes: Count = 256_000_000,
    on_error: str = "fail",
    max_rejects: Count = 10_000,
    splits_dir: PathLike | None = None,
    splits: str | Sequence[str] | None = None,
    split_ratios: str | Mapping[str, float] | None = None,
    split_seed: int = 0,
    max_tokens: Count | Mapping[str, Count] | None = None,
    dedup: bool = False,
    chat_template: PathLike | None = None,
    train_on: str = "assistant",
    overlong: str = "drop",
    format: str = "native",
    seq_len: Count | None = None,
    context_length: Count | None = None,
    row_len: Count | None = None,
    pack: str | None = None,
    remainder: str = "drop",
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
    keep_store: PathLike | None = None,
    force: bool = False,
    dry_run: bool = False,
) -> Mapping[str, Any]:
    """Tokenize `inputs` into a dataset in the folder `out`, and return its manifest.

    `inputs` is a file, folder, glob or URL; a list of those; an iterable of strings or records; or a mapping
    from split names to any of these. Each keyword is the option of `tokenmill build` with the same name.
    With `dry_run`, nothing is written and the result is the estimate. Calling it again resumes an interrupted
    build. Warnings go to the logger `tokenmill`.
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
    check_layout(layout)
    options = parse_options(
        eod=either("eod", eod, "eod_token", eod_token, "auto"),
        bos=bos,
        special_tokens=special_tokens,
        engine=engine,
        check=check,
        text_field=text_field,
        input_format=input_format,
        encoding=encoding,
        text_delimiter=text_delimiter,
        max_document_bytes=max_document_bytes,
        on_error=on_error,
        max_rejects=max_rejects,
        split_ratios=split_ratios,
        split_seed=split_seed,
        max_tokens=max_tokens,
        dedup=dedup,
        chat_template=chat_template,
        train_on=train_on,
    )
    execution = parse_execution(workers, executor, scheduler, work_dir, force)
    with disk_errors(), storage.one_revision():
        folder = None if dry_run and out is None else resolve_output(out)
        store = None if keep_store is None else resolve_output(keep_store)
        if store is not None and store == folder:
            raise UsageError("--keep-store needs a folder of its own, not the output folder.")
        found = sources.find_inputs(
            inputs,
            options.read,
            splits_dir=splits_dir,
            splits=parse_names(splits),
            exclude=[path for output in (folder, store) if output for path in own_paths(output, execution)],
        )
        for notice in found.notices:
            log.warning("%s", notice)
        notices = Notices()
        plan = plan_build(found, tokenizers.load(tokenizer), options, layout, notices)
        if folder is None or dry_run:
            return estimate(plan, execution.cores)
        return _build(plan, folder, store, execution, notices)


def _build(
    plan: BuildPlan, folder: str, store: str | None, execution: RunOptions, notices: Notices
) -> Manifest:
    layouts = {folder: plan.layout}
    if store is not None:  # finished first, since the main output removes the work folder
        layouts = {
            store: OutputLayout(license=plan.layout.license, source_dataset=plan.layout.source_dataset)
        } | layouts
    with contextlib.ExitStack() as stack:
        outputs = {
            path: stack.enter_context(
                claim(path, plan.build_spec(layout), execution, likely_files(layout, plan.config.splits))
            )
            for path, layout in reversed(layouts.items())
        }
        main, pending = outputs[folder], [path for path in layouts if outputs[path].finished is None]
        if pending:
            work = outputs[pending[-1]].work
            inputs = [item.path for item in plan.inputs.sources[:1] if item.path]
            runner = stack.enter_context(open_runner(execution, [*pending, work], inputs))
            warn_of_little_disk(plan, pending[-1], work, execution.cores)
            tokenized, rejects = tokenize(runner, work, plan, notices)
            for path in pending:
                export_dataset(runner, outputs[path], tokenized, layouts[path], notices, rejects)
        assert main.finished is not None
        return main.finished
