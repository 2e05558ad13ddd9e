"""The options of `build` that decide what is read and how it is tokenized."""

import os
from dataclasses import dataclass
from typing import Any

from tokenmill.errors import UsageError
from tokenmill.pipeline.layout import non_defaults
from tokenmill.pipeline.values import (
    Count,
    check_choice,
    parse_budget,
    parse_count,
    parse_ratios,
    parse_seed,
    spelled,
)
from tokenmill.sources import ReadOptions


@dataclass(frozen=True, kw_only=True)
class BuildOptions:
    eod: str = "auto"
    bos: bool = False
    special_tokens: str = "parse"
    engine: str = "auto"
    check: str = "sample"
    text_field: str | None = None
    input_format: str | None = None
    encoding: str | None = None
    text_delimiter: str | None = None
    max_document_bytes: int = 256_000_000
    split_ratios: dict[str, float] | None = None
    split_seed: int = 0
    max_tokens: int | dict[str, int] | None = None
    dedup: bool = False
    on_error: str = "fail"
    max_rejects: int = 10_000
    chat_template: str | None = None
    train_on: str = "assistant"

    @property
    def read(self) -> ReadOptions:
        return ReadOptions(
            text_field=self.text_field,
            input_format=self.input_format,
            encoding=self.encoding,
            text_delimiter=self.text_delimiter,
            max_document_bytes=self.max_document_bytes,
            prefer_chat=self.chat_template is not None,
        )

    def publishable(self) -> dict[str, Any]:
        options = {name: spelled(value) for name, value in non_defaults(self).items()}
        if self.chat_template is not None:
            options["chat_template"] = os.path.basename(self.chat_template)
        return options

    def total_budget(self, splits: tuple[str, ...]) -> int | None:
        """About where the build ends: splits after the first are taken to be small."""
        if isinstance(self.max_tokens, dict):
            return sum(self.max_tokens.values()) if splits[0] in self.max_tokens else None
        return self.max_tokens

    def split_names(self, given: tuple[str, ...]) -> tuple[str, ...]:
        """The splits of the result, from those of the inputs."""
        if self.split_ratios is not None and len(given) > 1:
            raise UsageError(
                f"--split-ratios deals out one input, and these are split already ({', '.join(given)}). "
                "Use one or the other."
            )
        names = tuple(self.split_ratios or given)
        for name in self.max_tokens if isinstance(self.max_tokens, dict) else ():
            if name not in names:
                raise UsageError(
                    f"--max-tokens names the split {name!r}, and the splits are {', '.join(names)}."
                )
        return names


def parse_options(
    *,
    eod: str | int | None,
    max_document_bytes: Count,
    split_ratios: Any,
    split_seed: int,
    max_tokens: Any,
    max_rejects: Count,
    chat_template: Any,
    **plain: Any,
) -> BuildOptions:
    options = BuildOptions(
        eod="none" if eod is None else str(eod),
        max_document_bytes=parse_count("max_document_bytes", max_document_bytes),
        split_ratios=None if split_ratios is None else parse_ratios(split_ratios),
        split_seed=parse_seed("split_seed", split_seed),
        max_tokens=None if max_tokens is None else parse_budget(max_tokens),
        max_rejects=parse_count("max_rejects", max_rejects, least=0),
        chat_template=None if chat_template is None else os.fspath(chat_template),
        **plain,
    )
    check_choice("special_tokens", options.special_tokens, ["parse", "text"])
    check_choice("engine", options.engine, ["auto", "reference"])
    check_choice("check", options.check, ["sample", "full"])
    check_choice("on_error", options.on_error, ["fail", "skip"])
    check_choice("train_on", options.train_on, ["assistant", "last", "all"])
    return options
