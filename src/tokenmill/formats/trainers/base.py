"""What is known of a trainer, and which split serves it as what."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Literal

from tokenmill.dataset.manifest import TokenizerInfo

# What the files hold for a `--seq-len`: rows of it; a stream that the trainer cuts itself; or separate
# documents, none of them longer.
Unit = Literal["rows", "stream", "documents"]

VALIDATION_NAMES = ("val", "validation", "valid", "dev", "eval")


@dataclass(frozen=True, kw_only=True)
class Trainer:
    title: str
    format: str
    dtype: str | None = None  # the only one that it reads
    text: Unit = "rows"
    chat: Unit | None = None  # None: it reads no loss mask
    seq_len: Literal["required", "optional", "never"] = "required"
    best_fit: bool = False  # it is told of the padding
    one_file: bool = False  # for each split
    least_shards: int = 1  # of the training split
    needs_validation: bool = False
    fixed_names: bool = False  # its files are called `train` and `val`, whatever the splits are called
    attention_mask: bool = False  # it takes Parquet as tokenized only with this column and `labels`
    most_ids: int | None = None
    separator: Literal["any", "required", "eos"] = "any"
    # From the tokenizer and the separator: raises at what it would misread, or returns a warning.
    check: Callable[[TokenizerInfo, int | None], str | None] = lambda tokenizer, eod: None

    # Its config, in pieces that `config.py` fills in. A piece with a value that is missing is left out.
    language: Literal["python", "yaml", "sh"]
    lines: tuple[str, ...]
    chat_lines: tuple[str, ...] = ()  # in their place, for conversations
    notes: tuple[str, ...] = ()  # become comments

    def unit(self, has_conversations: bool) -> Unit:
        return self.chat if has_conversations and self.chat else self.text


@dataclass(frozen=True)
class Roles:
    """The names of the splits to train, validate and test on."""

    train: str | None
    val: str | None
    test: str | None

    @classmethod
    def of(cls, splits: Collection[str]) -> "Roles":
        val = next(filter(splits.__contains__, VALIDATION_NAMES), None)
        others = [name for name in splits if name not in (*VALIDATION_NAMES, "test", "combined")]
        train = "train" if "train" in splits else others[0] if len(others) == 1 else None
        if train is None and len(splits) == len(others) + 1 and "combined" in splits:
            train = "combined"  # which holds nothing that is held out
        return cls(train, val, "test" if "test" in splits else None)
