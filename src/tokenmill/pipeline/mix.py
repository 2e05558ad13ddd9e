"""`tokenmill.mix`: the plan of a run on a mixture, and its rows as a dataset."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tokenmill import storage
from tokenmill.dataset.fingerprint import hash_json
from tokenmill.errors import UsageError
from tokenmill.formats.trainers.base import VALIDATION_NAMES
from tokenmill.formats.trainers.checks import DataFacts
from tokenmill.loading.dataset import Dataset
from tokenmill.loading.mixture import Mixture, blend_of
from tokenmill.loading.mixture_file import read_mixture
from tokenmill.loading.open import open as open_dataset
from tokenmill.loading.run_plan import plan_run
from tokenmill.options import OutputOptions, RunOptions
from tokenmill.pipeline.build_spec import BuildSpec
from tokenmill.pipeline.checkpoint import spools_in, stage_folder
from tokenmill.pipeline.checksums import check_files
from tokenmill.pipeline.export.driver import export_dataset, likely_files
from tokenmill.pipeline.layout import OutputLayout, check_layout, choose_dtype, fit_to_trainer
from tokenmill.pipeline.mixed_rows import MixedRows, mixed_split, needs_mask
from tokenmill.pipeline.output_dir import claim, disk_errors, resolve_output
from tokenmill.pipeline.tokenized import TokenizedDataset, TokenizedSplit
from tokenmill.pipeline.workers import open_runner
from tokenmill.progress import Notices, log
from tokenmill.storage import PathLike
from tokenmill.values import Count, parse_count, short_names

_MOST_IDS = 1 << 31
_SHUFFLES_DOCUMENTS = "megatron"  # the format whose trainers all do, and cannot be told not to


def mix(
    mixture: Mixture | PathLike,
    out: PathLike | None = None,
    *,
    tokens: Count,
    seed: int = 0,
    trainer: str | None = None,
    format: str = "native",
    seq_len: Count | None = None,
    context_length: Count | None = None,
    row_len: Count | None = None,
    dtype: Any = None,
    shard_tokens: Count | None = None,
    compression: str | None = None,
    license: str | None = None,
    source_dataset: str | Sequence[str] | None = None,
    workers: int | None = None,
    executor: Any = "local",
    scheduler: str | None = None,
    work_dir: PathLike | None = None,
    force: bool = False,
) -> Mapping[str, Any]:
    """Write the rows that a `Loader` gives for a mixture, in that order, and return the manifest.

    Without `out`, return the plan of the run and write nothing. Calling it again resumes.

    Example:
        tokenmill.mix("mixture.yaml", "run", tokens="10B", trainer="llmc")

    Args:
        mixture: A `Mixture`, or its YAML file.
        out: The new dataset's folder, or an `s3://` URL.
        tokens: The length of the run, over all ranks.
        seed: The loader's seed.
        trainer: Set the layout for this trainer, and refuse what it would misread.
        format: `native`, tokenmill's own, or a trainer's. docs/formats.md lists them.
        seq_len: The length to train on, in place of the file's.
        context_length: Another name for `seq_len`.
        row_len: The stored width of a row, if it is not the format's usual one.
        dtype: The stored type of a token. By default, the format's convention.
        shard_tokens: The most tokens in a file.
        compression: `zstd`, for `arrayrecord` and `parquet`.
        license: The data's licence, for the card.
        source_dataset: The Hub datasets that the text came from, for the card.
        workers: How many cores to use. By default, all.
        executor: As for `build`.
        scheduler: The address of a Dask scheduler.
        work_dir: Where unfinished work is kept. By default, inside `out`.
        force: Replace what tokenmill wrote in `out` before.

    Raises:
        TokenmillError: For anything that the caller can mend. The message says how.
    """
    keywords = dict(locals())
    defaults = {
        name: default
        for group in (OutputOptions, RunOptions)
        for name, (default, _) in group.declared().items()
    }
    layout, execution = (
        OutputLayout.from_keywords(defaults | keywords),
        RunOptions.from_keywords(defaults | keywords),
    )
    budget, notices = parse_count("tokens", tokens), Notices()
    with disk_errors(), storage.one_revision():
        train = _mixture(mixture, layout.seq_len, only_to_count=out is None)
        plan = plan_run(train, budget)
        if out is None:
            for warning in plan["warnings"]:
                log.warning("%s", warning)
            return plan
        for warning in plan["warnings"]:
            notices.add(warning)
        folder, mixtures = resolve_output(out), {"train": train} | _validation(train, layout, notices)
        datasets = [dataset for own in mixtures.values() for dataset in own.datasets.values()]
        _refuse_to_overwrite(datasets, folder)
        options = {"tokens": budget} | layout.given()
        described = _described(train, plan, notices)
        layout, width = _fitted(layout, described, train, list(mixtures), notices)
        made_from = {"mixture": hash_json([_identity(own) for own in mixtures.values()])}
        with claim(
            folder, BuildSpec("mix", options, made_from, []), execution, likely_files(layout, list(mixtures))
        ) as output:
            if output.finished is not None:
                return output.finished
            files = [file for dataset in datasets for file in dataset._opened.files]
            with open_runner(execution, [folder, output.work], [file.path for file in files]) as runner:
                check_files(runner, {file for file in files if not file.is_streamed})
                identity = [made_from, budget, layout.seed, width]
                planned = stage_folder(output.work, "mixed", identity)
                splits = {
                    name: _split(
                        own, budget if own is train else None, width, layout, storage.join(planned, name)
                    )
                    for name, own in mixtures.items()
                }
                _warn_of_losses(splits["train"], train, layout, notices)
                return export_dataset(
                    runner, output, replace(described, splits=splits, identity=identity), layout, notices
                )


def _mixture(given: Mixture | PathLike, seq_len: int | None, *, only_to_count: bool) -> Mixture:
    if isinstance(given, str | os.PathLike):
        return read_mixture(Mixture, given, seq_len, only_to_count=only_to_count)
    if not isinstance(given, Mixture):
        raise UsageError(
            f"mix takes a tokenmill.Mixture or the path of its file, not a {type(given).__name__}."
        )
    if seq_len not in (None, given.seq_len):
        raise UsageError(f"The mixture's seq_len is {given.seq_len:,}, not {seq_len:,}. Leave out seq_len.")
    return given


def _held_out(dataset: Dataset) -> Dataset | None:
    """Open the validation split that goes with a source: `val` for `train`, `web_val` for `web_train`."""
    folder, splits, arguments = dataset._location
    stem = "" if dataset.split == "train" else dataset.split.removesuffix("_train") + "_"
    name = next((stem + end for end in VALIDATION_NAMES if stem + end in splits), None)
    manifest = dataset._opened.manifest
    if name is None or (manifest and manifest.splits[name].tokens < (dataset.row_len or 0)):
        return None
    return open_dataset(folder, name, **arguments)


def _validation(train: Mixture, layout: OutputLayout, notices: Notices) -> dict[str, Mixture]:
    """For a trainer, mix the sources' own validation splits: each row once, at the first weights."""
    sources = {
        name: (held_out, train.weights[name])
        for name, dataset in train.datasets.items()
        if layout.trainer and train.weights[name] and (held_out := _held_out(dataset))
    }
    if not sources and layout.trainer_spec and layout.trainer_spec.needs_validation:
        notices.add(
            f"{layout.trainer_spec.title} needs a validation split, and no source has one that fills a row. "
            "Only train is written. Build the sources with --split-ratios train=0.99,val=0.01."
        )
    return {"val": Mixture(sources, max_epochs=dict.fromkeys(sources, 1))} if sources else {}


def _refuse_to_overwrite(datasets: list[Dataset], folder: str) -> None:
    for dataset in datasets:
        source, out = os.path.realpath(dataset._location.folder), os.path.realpath(folder)
        if out == source or (dataset._opened.manifest is None and out.startswith(source + "/")):
            raise UsageError(
                f"{storage.redact(dataset._location.folder)} is being read, so it cannot be the output "
                "or hold it. Choose another folder."
            )


def _identity(mixture: Mixture) -> Any:
    blend = blend_of(mixture)
    return [[vars(source.geometry) for source in blend.sources], blend.weights, blend.phases, blend.most_rows]


def _as_file(mixture: Mixture) -> dict[str, Any]:
    """Return the mixture as its file would give it, with no folders but the datasets' own."""
    paths = short_names([dataset._location.folder for dataset in mixture.datasets.values()])
    sources = {}
    for path, (name, dataset) in zip(paths, mixture.datasets.items(), strict=True):
        arguments = dataset._location.arguments
        settings = {key: arguments[key] for key in ("row_len", "pack", "dtype", "eod")}
        settings |= {
            "overlong": arguments["overlong"] if arguments["pack"] else None,
            "max_epochs": mixture.max_epochs.get(name),
        }
        own = {"path": path, "split": dataset.split, "weight": mixture.weights[name]}
        sources[name] = own | {key: value for key, value in settings.items() if value is not None}
    phases = {str(start): weights for start, weights in mixture.phases.items()}
    return {"seq_len": mixture.seq_len, "sources": sources} | ({"phases": phases} if phases else {})


def _described(train: Mixture, plan: dict[str, Any], notices: Notices) -> TokenizedDataset:
    """Return all that is known of the output but its splits."""
    opened = [dataset._opened for dataset in train.datasets.values()]
    tokenizer = next((split.tokenizer for split in opened if split.tokenizer), None)
    eods, bos = ({getattr(split, name) for split in opened} for name in ("eod", "bos"))
    if len(eods) > 1:
        notices.add("The sources differ in their separator, so the result names none.")
    sides = {split.data.separator_first for split in opened}
    if len(sides) > 1:
        notices.add(
            "Some sources have the separator before each document and others after it. Bounds that are found "
            "by the separator will be one token late in the former. To avoid that, convert those to a store."
        )
    highest = [int(np.iinfo(split.data.tokens.dtype).max) for split in opened if not split.tokenizer]
    manifest = opened[0].manifest
    fingerprints = {name: dataset.fingerprint for name, dataset in train.datasets.items()}
    mixture = {"file": _as_file(train), "plan": plan, "fingerprints": fingerprints}
    return TokenizedDataset(
        splits={},
        identity=None,
        is_mapped=True,
        has_conversations=False,  # the rows are packed already, whatever they hold
        vocab_size=tokenizer.vocab_size if tokenizer else min(max(highest) + 1, _MOST_IDS),
        tokenizer=tokenizer,
        eod=opened[0].eod if len(eods) == 1 else None,
        eod_text=manifest.eod_text if manifest and len(eods) == 1 else None,
        bos=opened[0].bos if len(bos) == 1 else None,
        tokenization={"mixture": mixture | {"separator_first": all(sides)}},
        inputs=[],
    )


def _fitted(
    layout: OutputLayout, described: TokenizedDataset, train: Mixture, splits: list[str], notices: Notices
) -> tuple[OutputLayout, int]:
    """Complete the layout from the mixture, and return the width of its rows."""
    data, trainer, seq_len = blend_of(train).order_of_rows(0)[1], layout.trainer_spec, train.seq_len
    takes_length = trainer.seq_len != "never" if trainer else layout.spec.rows != "never"
    layout = replace(layout, seq_len=seq_len if takes_length else None)
    packed = [rows.data.row_ends is not None for rows in data.values()]
    is_wanted = (any(packed) and trainer.best_fit) if trainer else all(packed)
    if is_wanted and layout.geometry and layout.spec.allows_best_fit:
        layout = replace(layout, pack="best-fit")
    has_mask = needs_mask(data, is_best_fit=layout.pack == "best-fit")
    if trainer and (trainer.unit(has_mask) == "documents" or trainer.format == _SHUFFLES_DOCUMENTS):
        raise UsageError(
            f"{trainer.title} takes this data as separate documents, and packs and orders them itself. "
            f"Convert each source with --trainer {layout.trainer}, and mix them in its config."
        )
    check_layout(layout)
    choose_dtype(layout, described.vocab_size)
    facts = DataFacts(
        splits=splits,
        tokenizer=described.tokenizer,
        eod=described.eod,
        has_conversations=False,
        has_mask=has_mask,
    )
    layout = fit_to_trainer(replace(layout, may_lack_validation=True), facts, notices)
    narrowest = min(rows.geometry.row_len for rows in data.values())
    # A trainer that cuts a stream into windows of its own length then gets the same rows.
    # Of those, only `CausalLMDataset` reads a mask, and with one it takes the spare token too.
    is_windowed = layout.unit == "stream" and not has_mask
    width = layout.geometry[0] if layout.geometry else seq_len if is_windowed else narrowest
    if width > narrowest:
        raise UsageError(
            f"--format {layout.format} has rows of {width:,} tokens, and a source has only {narrowest:,}. "
            "Use a store of that source, and open it without row_len."
        )
    _refuse_to_cut_ends(train, width)
    return layout, width


def _refuse_to_cut_ends(mixture: Mixture, width: int) -> None:
    for name, rows in blend_of(mixture).rows.items():
        if rows.geometry.row_len > width and (rows.data.row_ends is not None or rows.data.mask is not None):
            raise UsageError(
                f"These rows would hold {width:,} tokens, and those of {name!r} have "
                f"{rows.geometry.row_len:,}, so conversations or whole documents would lose their last "
                f"token. Add `row_len: {width}` to the mixture, or pass row_len={width} to open. If that "
                "source is packed already, use a store of it."
            )


def _split(
    mixture: Mixture, budget: int | None, width: int, layout: OutputLayout, folder: str
) -> TokenizedSplit:
    order, data = blend_of(mixture).order_of_rows(layout.seed)
    count = order.end if budget is None else min(-(-budget // mixture.seq_len), order.end)
    rows = MixedRows(order, data, count, width, layout.pack == "best-fit")
    with_bounds = layout.needs_bounds or layout.spec.holds_bounds or rows.is_best_fit
    return mixed_split(
        rows, spools_in(folder), with_bounds=with_bounds, separator_first=layout.spec.separator_first
    )


def _warn_of_losses(split: TokenizedSplit, mixture: Mixture, layout: OutputLayout, notices: Notices) -> None:
    if split.counts.tokens["truncated"]:
        notices.add(
            f"These rows hold {mixture.seq_len:,} tokens, so each loses the one more that its source has for "
            f"the last label. To lose none, add `row_len: {mixture.seq_len}` to the mixture."
        )
    if split.counts.seen["masked_padding"]:
        notices.add(
            "The padding of best-fit rows is stored as tokens that the loss mask leaves out: "
            f"{split.counts.seen['masked_padding']:,}."
        )
    for name, rows in blend_of(mixture).rows.items():
        if rows.data.mask is not None and not rows.is_packed:
            notices.add(
                f"The conversations of {name!r} are cut wherever a row ends, so some answers lose their "
                "questions. To keep them whole, give that source `pack: best-fit`."
            )
    if layout.format == _SHUFFLES_DOCUMENTS:
        notices.add(
            "Megatron-LM, GPT-NeoX and MaxText would take the pieces of these rows for documents, and "
            "shuffle and join them, so that neither rows nor phases hold. For those, convert each source, "
            "and mix them in the trainer's config."
        )
    elif mixture.phases:
        notices.add(
            "The phases hold only for a trainer that reads these rows in order. One that shuffles them, or "
            "draws random windows, gets the overall shares alone."
        )
