"""From the arguments of `build` to a plan that is known to be good, before anything is written."""

import dataclasses
import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tokenmill import sources
from tokenmill import tokenizer as tokenizers
from tokenmill.dataset.fingerprint import hash_json
from tokenmill.dataset.manifest import InputInfo
from tokenmill.errors import UsageError
from tokenmill.options import BuildOptions
from tokenmill.pipeline.build_spec import BuildSpec
from tokenmill.pipeline.checkpoint import Shared
from tokenmill.pipeline.layout import OutputLayout, check_split_names, choose_dtype
from tokenmill.pipeline.select.exclusions import Exclusions, Framing, open_exclusions
from tokenmill.pipeline.tokenize.encode import EncodeConfig
from tokenmill.progress import Notices
from tokenmill.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokenmill.chat import ChatOptions


@dataclass(frozen=True)
class BuildPlan:
    inputs: sources.Inputs
    layout: OutputLayout
    config: EncodeConfig  # with the first engine to try
    engines: list[str]
    exclusions: Exclusions

    @property
    def options(self) -> BuildOptions:
        return self.config.options

    @property
    def most_tokens(self) -> int | None:
        """About where the build ends. Splits after the first are taken to be small."""
        budget = None if self.options.split_by else self.options.max_tokens
        if isinstance(budget, dict):
            return sum(budget.values()) if self.config.splits[0] in budget else None
        return budget

    @property
    def text_bytes(self) -> int:
        return sources.expected_bytes(self.inputs, self.most_tokens)

    @property
    def rewrites_tokens(self) -> bool:
        """A store that needs no rearranging becomes the output where it lies."""
        layout = self.layout
        picks = self.options.dedup or self.options.dedup_against or self.options.split_by
        return bool(not layout.spec.is_store or layout.shuffle or layout.shard_tokens or picks)

    def build_spec(self, layout: OutputLayout) -> BuildSpec:
        tokenizer, chat = self.config.tokenizer, self.config.chat
        options = {"tokenizer": tokenizer.name, **self.options.given(), **layout.given()}
        made_from = {"tokenizer": tokenizer.content_hash, "separator": str(self.config.eod)}
        made_from |= self.exclusions.made_from
        if chat is not None:
            made_from["chat template"] = hash_json(dataclasses.asdict(chat))
        listed = [
            InputInfo(
                name=item.name, split=item.split, size=item.size, stamp=item.stamp, documents=None, tokens=0
            )
            for item in self.inputs.sources
        ]
        return BuildSpec("build", options, made_from, listed)


def plan_build(
    inputs: sources.Inputs,
    tokenizer: Tokenizer,
    options: BuildOptions,
    layout: OutputLayout,
    notices: Notices,
) -> BuildPlan:
    sources.consulted_fields(options)  # which refuses a bad condition
    splits = _split_names(options, inputs.splits)
    check_split_names(layout, splits)
    dtype = choose_dtype(layout, tokenizer.vocab_size)
    notices.add(layout.spec.check_dtype(dtype.name, tokenizer.vocab_size))
    eod = tokenizers.choose_eod(tokenizer, options.eod)
    if options.bos and tokenizer.bos is None:
        raise UsageError(f"{tokenizer.name} has no BOS token. Leave out --bos.")
    firsts = {source.split: index for index, source in reversed(list(enumerate(inputs.sources)))}
    is_chat = [sources.describe(inputs, index, options).is_chat for index in sorted(firsts.values())]
    if tokenizer.adds_bos and not options.bos and not all(is_chat):
        notices.add(
            f"{tokenizer.name} normally puts a BOS token before a text, and none is added here. "
            "Pass --bos for one."
        )
    for warning in tokenizer.warnings:
        notices.add(warning)
    if any(is_chat) and not tokenizer.has_all_templates and options.chat_template is None:
        notices.add(
            f"The Hub could not be asked whether {tokenizer.name} has further chat templates, such as one "
            "for tools. Those in the cache are used."
        )
    engines = tokenizers.engine_names(tokenizer, options.engine)
    config = EncodeConfig(
        tokenizer=tokenizer,
        engine=engines[0],
        options=options,
        eod=eod,
        bos=tokenizer.bos if options.bos else None,
        dtype=(dtype if layout.spec.is_store else choose_dtype(OutputLayout(), tokenizer.vocab_size)).name,
        chat=_chat(tokenizer, options) if any(is_chat) or options.chat_template else None,
        splits=splits,
    )
    template_hash = hash_json(config.chat.template) if config.chat else None
    exclusions = open_exclusions(
        options, Framing(tokenizers.info(tokenizer), eod, config.bos, template_hash), notices
    )
    if benchmarks := exclusions.benchmarks:
        config = dataclasses.replace(
            config, benchmarks_hash=benchmarks.content_hash, benchmarks=Shared(benchmarks.index)
        )
    return BuildPlan(inputs, layout, config, engines, exclusions)


def _split_names(options: BuildOptions, given: tuple[str, ...]) -> tuple[str, ...]:
    """Name the splits of the result, from those of the inputs."""
    if options.split_ratios is not None and len(given) > 1:
        raise UsageError(
            f"--split-ratios splits one input, and these are split already ({', '.join(given)}). "
            "Use one or the other."
        )
    names = tuple(options.split_ratios or given)
    for name in options.max_tokens if isinstance(options.max_tokens, dict) else ():
        if name not in names and not options.split_by:
            raise UsageError(f"--max-tokens names the split {name!r}, and the splits are {', '.join(names)}.")
    return names


def _chat(tokenizer: Tokenizer, options: BuildOptions) -> "ChatOptions":
    from tokenmill.chat import resolve_chat

    return resolve_chat(tokenizer, options.chat_template, options.train_on)


def chat_record(plan: BuildPlan) -> dict[str, Any]:
    """Say how the conversations were rendered, for the manifest."""
    chat = plan.config.chat or _chat(plan.config.tokenizer, plan.options)
    name = os.path.basename(chat.template_name)
    return {
        "template": name,
        "template_hash": hash_json(chat.template),
        "train_on": chat.train_on,
        "date": chat.date,
    }
