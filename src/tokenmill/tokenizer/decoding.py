"""From ids back to bytes, a block at a time and without the GIL."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tokenmill.tokenizer.texts import Texts


class Decoder:
    def __init__(self, tokens: list[bytes]) -> None:
        offsets = np.cumsum([0, *map(len, tokens), 0])  # the last stands for any id that the vocabulary lacks
        buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(tokens))]
        self._tokens = pa.Array.from_buffers(pa.large_string(), len(tokens) + 1, buffers)

    def decode(self, ids: NDArray[np.integer[Any]]) -> Texts:
        """Return each token's bytes, end to end."""
        known = np.minimum(ids.astype(np.uint32, copy=False), len(self._tokens) - 1)
        indices = pa.Array.from_buffers(pa.uint32(), len(known), [None, pa.py_buffer(known)])
        return Texts.from_arrow(self._tokens.take(indices))
