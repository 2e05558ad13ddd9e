"""splintr: slower than gigatoken, but it loads more tokenizers."""

import numpy as np

from tokenmill.tokenizer.definition import assemble
from tokenmill.tokenizer.texts import Texts, flatten
from tokenmill.tokenizer.types import Ids, Indices, TokenizerFile
from tokenmill.tokenizer.vocabulary import TokenizerFacts, engine_parts


class Splintr:
    package = "splintr-rs"

    @staticmethod
    def is_for(known: TokenizerFacts) -> bool:
        return True

    def __init__(self, file: TokenizerFile, special_tokens: str) -> None:
        import splintr

        self._backend = splintr.from_json_bytes(assemble(*engine_parts(file, special_tokens)))

    def encode(self, texts: Texts, threads: int) -> tuple[Ids, Indices]:
        # A document a call stays on the caller's thread, without the GIL, and needs no pool.
        rows = (self._backend.encode_flat(texts.string(index)) for index in range(len(texts)))
        return flatten([np.frombuffer(row, "<u4") for row in rows])
