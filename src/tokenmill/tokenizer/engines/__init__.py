"""The fast engines. A new one is a module and a line in `ENGINES`. `parity` holds them to the reference."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from typing import Protocol

from tokenmill.tokenizer.engines.gigatoken import Gigatoken
from tokenmill.tokenizer.engines.own_bpe import OwnBpe
from tokenmill.tokenizer.engines.splintr import Splintr
from tokenmill.tokenizer.texts import Texts
from tokenmill.tokenizer.types import Ids, Indices, TokenizerFile
from tokenmill.tokenizer.vocabulary import TokenizerFacts


class Engine(Protocol):
    """Made from a tokenizer and the value of --special-tokens. It declines one by raising any error."""

    package: str  # whose version decides its ids

    @staticmethod
    def is_for(known: TokenizerFacts) -> bool:
        """Tell whether it is worth trying on a tokenizer of this kind."""

    def __init__(self, file: TokenizerFile, special_tokens: str) -> None: ...

    def encode(self, texts: Texts, threads: int) -> tuple[Ids, Indices]:
        """Return all ids, and where each text's start. Many threads call this at once."""


# The fastest first.
ENGINES: dict[str, type[Engine]] = {"tokenmill": OwnBpe, "gigatoken": Gigatoken, "splintr": Splintr}


@functools.cache
def version(engine: str) -> str:
    return metadata.version("tokenizers" if engine == "reference" else ENGINES[engine].package)
