"""One shard of a store: `.tokens`, `.docs`, and `.mask` where not every token is trained.

`.docs` holds every document's END, counted from the start of the shard, and then every document's ORIGIN.
"""

from typing import Any

import numpy as np

from tokenmill.store.columns import FileColumn
from tokenmill.store.split import END, MASK, ORIGIN, Split

TOKENS, DOCS, MASKS = ".tokens", ".docs", ".mask"
DOCUMENT_BYTES = END.itemsize + ORIGIN.itemsize


def open_shard(stem: str, dtype: np.dtype[Any], tokens: int, documents: int, has_mask: bool) -> Split:
    return Split(
        tokens=FileColumn(stem + TOKENS, dtype, tokens),
        mask=FileColumn(stem + MASKS, MASK, tokens) if has_mask else None,
        ends=FileColumn(stem + DOCS, END, documents),
        origins=FileColumn(stem + DOCS, ORIGIN, documents, documents * END.itemsize),
    )
