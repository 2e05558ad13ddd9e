"""One shard of a store: `.tokens`, `.docs`, and `.mask` where not every token is trained.

`.docs` holds every document's END, counted from the start of the shard, and then every document's ORIGIN.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from tokenmill.storage import File
from tokenmill.store.columns import FileColumn
from tokenmill.store.split import END, MASK, ORIGIN, Split

TOKENS, DOCS, MASKS = ".tokens", ".docs", ".mask"
DOCUMENT_BYTES = END.itemsize + ORIGIN.itemsize


def open_shard(
    file: Callable[[str], File], dtype: np.dtype[Any], tokens: int, documents: int, has_mask: bool
) -> Split:
    """`file` gives the shard's file of a suffix."""
    return Split(
        tokens=FileColumn(file(TOKENS), dtype, tokens),
        mask=FileColumn(file(MASKS), MASK, tokens) if has_mask else None,
        ends=FileColumn(file(DOCS), END, documents),
        origins=FileColumn(file(DOCS), ORIGIN, documents, documents * END.itemsize),
    )
