"""What the first stage of `build` or `convert` hands to the second."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tokenmill.dataset.manifest import InputInfo, TokenizerInfo
from tokenmill.dataset.split import Split

if TYPE_CHECKING:
    from tokenmill.pipeline.temp_shards import TempShard


@dataclass
class Counts:
    documents: Counter[str] = field(default_factory=Counter)  # by drop reason
    tokens: Counter[str] = field(default_factory=Counter)
    seen: Counter[str] = field(default_factory=Counter)  # the manifest's `counts`

    def add(self, other: "Counts") -> None:
        self.documents.update(other.documents)
        self.tokens.update(other.tokens)
        self.seen.update(other.seen)


@dataclass(frozen=True)
class TokenizedSplit:
    """The documents of a split, not yet shuffled or packed."""

    data: Split
    counts: Counts
    folder: str = ""
    temp_shards: Sequence["TempShard"] = ()  # shards in `folder` that `data` begins with, in order


@dataclass(frozen=True, kw_only=True)
class TokenizedDataset:
    splits: dict[str, TokenizedSplit]
    identity: Any  # changes whenever the content does
    is_mapped: bool  # its files can be read at random cheaply
    has_conversations: bool
    vocab_size: int
    tokenizer: TokenizerInfo | None
    eod: int | None
    eod_text: str | None
    bos: int | None
    tokenization: dict[str, Any]
    inputs: list[InputInfo]
    why_empty: dict[str, str] = field(default_factory=dict)  # by split, should it have got no document
