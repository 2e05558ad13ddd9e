"""The first stage of a build, on the fastest engine whose work stands up to the check."""

import contextlib
import itertools
from collections import Counter
from dataclasses import replace
from typing import Any

from tokenmill import progress, sources, storage
from tokenmill import tokenizer as tokenizers
from tokenmill.errors import TokenmillError
from tokenmill.machine import usable_cores
from tokenmill.options import Redoes
from tokenmill.pipeline.checkpoint import read_record, stage_folder, write_record
from tokenmill.pipeline.executor import Runner
from tokenmill.pipeline.select.exclusions import Excluder
from tokenmill.pipeline.select.selection import Selection
from tokenmill.pipeline.tokenize.encode import EncodeConfig
from tokenmill.pipeline.tokenize.feed import feed
from tokenmill.pipeline.tokenize.plan import BuildPlan, chat_record
from tokenmill.pipeline.tokenize.worker import TokenizeJob
from tokenmill.pipeline.tokenized import TokenizedDataset
from tokenmill.progress import Notices, log

_LONG_INPUT_BYTES = 32 << 20
_NAMED_VALUES = 5


def tokenize(runner: Runner, work: str, plan: BuildPlan, notices: Notices) -> TokenizedDataset:
    passed_over: dict[str, str] = {}
    identities = {engine: replace(plan.config, engine=engine).identity for engine in plan.engines}
    for engine in plan.engines:
        config, identity = replace(plan.config, engine=engine), identities[engine]
        # A resumed build must not go back to an engine that gave wrong ids.
        mismatch_file = storage.join(work, f"mismatch.{identity}.json")
        mismatch = read_record(mismatch_file, str)
        try:
            if not mismatch:
                # An earlier run may have got as far as a later engine, whose units must stay.
                folder = stage_folder(work, "units", identity, keep=identities.values())
                excluder = Excluder(runner, work, plan.exclusions)
                selection = _run(runner, folder, plan, config, excluder)
                sources.refuse_absent_fields(selection.survey, plan.options)
                _warn_of_unread_inputs(plan, selection, notices)
                for _, warning in selection.survey.warnings:
                    notices.add(warning)
                tokenized = _tokenized_dataset(
                    plan, config, selection, [identity, selection.identity], work, passed_over
                )
                return replace(
                    tokenized,
                    tokenization=tokenized.tokenization
                    | excluder.finish(notices)
                    | _values_record(selection, notices),
                    drop_lists={"rejected": selection.rejects.lines, "contaminated": excluder.contaminated},
                )
        except tokenizers.EngineUnusable as error:
            passed_over[engine] = str(error)
            if isinstance(error, tokenizers.EngineNotBuilt):
                log.warning("%s", error)
            continue
        except tokenizers.EngineMismatch as error:
            write_record(mismatch_file, mismatch := str(error))
            if plan.inputs.feeds:
                raise TokenmillError(
                    f"{error} The work of {engine} was discarded, and a stream cannot be read again. "
                    "Run the same command again: it will use the next engine."
                ) from None
        del identities[engine]
        passed_over[engine] = mismatch
        notices.add(f"{mismatch} The work of {engine} was discarded, and the next engine took over.")
    raise TokenmillError(f"No engine can run {plan.config.tokenizer.name}: {'; '.join(passed_over.values())}")


def _run(runner: Runner, folder: str, plan: BuildPlan, config: EncodeConfig, excluder: Excluder) -> Selection:
    threads = runner.slots if runner.in_process else None
    if plan.inputs.feeds:  # they can be read only once, so learn first whether this engine will do
        config.encoder(threads or usable_cores())
    if not runner.in_process:
        copy = storage.join(folder, "tokenizer.json")
        storage.write_bytes(copy, storage.read_bytes(config.tokenizer.path))
        config = replace(config, tokenizer=replace(config.tokenizer, path=copy))
    if config.benchmarks:
        config = replace(config, benchmarks=runner.share(folder, config.benchmarks.get()))
    check_name = plan.layout.spec.check_split_name
    selection = Selection(
        folder, config.dtype, plan.inputs, config.splits, plan.options, excluder, check_name
    )
    job = TokenizeJob(config, folder, threads, selection.rejects.limit, plan.rewrites_tokens)
    sizes = [source.size for source in plan.inputs.sources]
    most_tokens = plan.most_tokens
    progress.current.get().begin(
        "Tokenizing", None if None in sizes else sum(filter(None, sizes)), most_tokens
    )
    unit_bytes = sources.default_unit_bytes(plan.inputs, most_tokens)
    tasks = sources.cut(plan.inputs, config.options, unit_bytes, selection.wants)
    only_samples = config.engine != "reference" and config.options.check == "sample"
    is_long = sum(filter(None, sizes)) > _LONG_INPUT_BYTES
    with contextlib.ExitStack() as stack:
        if threads and only_samples and is_long:
            stack.enter_context(
                tokenizers.reference_in_child(config.tokenizer, config.options.special_tokens, threads)
            )
        if resumed := feed(runner, job, tasks, selection, sum(filter(None, sizes))):
            log.info("Reused %s tokenized unit%s of the earlier run.", f"{resumed:,}", "s" * (resumed > 1))
    return selection


def _values_record(selection: Selection, notices: Notices) -> dict[str, Any]:
    stems = selection.stems()
    if renamed := [f"{value[:60]!r} is {stem}" for value, stem in stems.items() if value != stem]:
        more = f", and {len(renamed) - _NAMED_VALUES} more, which the manifest lists" * (
            len(renamed) > _NAMED_VALUES
        )
        notices.add(
            f"Some values cannot name a split as they are: {', '.join(renamed[:_NAMED_VALUES])}{more}."
        )
    return {"split_values": {stem: value for value, stem in stems.items()}} if stems else {}


def _warn_of_unread_inputs(plan: BuildPlan, selection: Selection, notices: Notices) -> None:
    """Warn of inputs that a budget left unread.

    With --shuffle a budget looks like a sample of the whole input, which it is not.
    """
    for split in plan.inputs.splits if plan.layout.shuffle else ():
        own = [index for index, source in enumerate(plan.inputs.sources) if source.split == split]
        unread = list(itertools.takewhile(lambda index: not selection.by_source[index, 0], reversed(own)))
        if not selection.wants(split):
            rest = f" {len(unread):,} of its {len(own):,} files gave nothing." if unread else ""
            notices.add(
                f"--max-tokens keeps the start of the input of {split!r}, and --shuffle only reorders that: "
                f"the rest was never read.{rest} For a fair sample, list the files in a random order."
            )


def _tokenized_dataset(
    plan: BuildPlan,
    config: EncodeConfig,
    selection: Selection,
    identity: Any,
    work: str,
    passed_over: dict[str, str],
) -> TokenizedDataset:
    tokenizer, splits = config.tokenizer, selection.finish()
    counts = sum((split.counts.seen for split in splits.values()), Counter[str]())
    tokenization = tokenizers.provenance(tokenizer, config.engine) | {
        "check": config.options.check,
        "checked_documents": counts["checked_documents"],
        "reference_documents": counts["reference_documents"],
        "passed_over": passed_over,
        "records": selection.survey.summary(),
    }
    if counts["conversations"]:
        tokenization["chat"] = chat_record(plan)
    by_source = zip(plan.build_spec(plan.layout).inputs, selection.by_source.tolist(), strict=True)
    return TokenizedDataset(
        splits=splits,
        identity=[identity, plan.options.given(Redoes.EXPORT), plan.exclusions.made_from],
        is_mapped=not storage.is_remote(work),
        has_conversations=counts["conversations"] > 0,
        vocab_size=tokenizer.vocab_size,
        tokenizer=tokenizers.info(tokenizer),
        eod=config.eod,
        eod_text=None if config.eod is None else tokenizers.token_text(tokenizer, config.eod),
        bos=config.bos,
        tokenization=tokenization,
        inputs=[replace(item, documents=documents, tokens=tokens) for item, (documents, tokens) in by_source],
        why_empty=selection.why_empty(),
    )
