"""`tokenmill.open`: finding a split, and cutting it into rows."""

import os
import warnings
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tokenmill import formats, storage
from tokenmill.dataset.manifest import WrittenMix
from tokenmill.dataset.split import Hints, OpenedSplit, Split
from tokenmill.errors import UsageError
from tokenmill.loading.dataset import Dataset, Location
from tokenmill.loading.rows import Geometry, Rows
from tokenmill.options import OutputOptions
from tokenmill.packing.best_fit import best_fit
from tokenmill.packing.concat import concat
from tokenmill.storage import overlap
from tokenmill.values import check_choice, optional_number
from tokenmill.wording import plural

_CALLER = 4  # the stack level of the user's call, seen from the functions that warn


def open(
    path: storage.PathLike,
    split: str | None = None,
    seq_len: int | None = None,
    *,
    row_len: int | None = None,
    pack: str | None = None,
    overlong: str = "drop",
    dtype: DTypeLike | None = None,
    eod: int | None = None,
    cache_dir: storage.PathLike | None = None,
    stream: bool = False,
) -> Dataset:
    """Open one split of a token dataset in any format that tokenmill knows, whoever wrote it.

    Args:
        path: A folder or one data file, local or a URL.
        split: By default the only one, else `train`.
        seq_len: The length to train on. A stream is cut into disjoint rows of `seq_len + 1` tokens.
        row_len: The width of a row, where that should be `seq_len` itself.
        pack: `concat`, or `best-fit` to keep documents whole. By default, stored rows stay as they are.
        overlong: Under `best-fit`, what to do with a conversation longer than a row: `drop`, `truncate`
            or `fail`.
        dtype: The type of the tokens, for files that do not say it.
        eod: The id that separates documents, for files that do not say it.
        cache_dir: Where the split of a remote dataset is kept.
        stream: Fetch each row of a remote dataset when it is needed, and download nothing.

    Example:
        dataset = tokenmill.open("data", split="train", seq_len=2048)
        first_row = dataset[0]
    """
    seq_len, row_len = optional_number("seq_len", seq_len, 1), optional_number("row_len", row_len, 2)
    if seq_len and row_len and row_len - seq_len not in (0, 1):
        raise UsageError(f"row_len must be seq_len or one more ({seq_len} or {seq_len + 1}), not {row_len}.")
    for name, value in {"pack": pack or "concat", "overlong": overlong}.items():
        check_choice(name, value, OutputOptions.declared()[name][1].choices)
    hints = Hints(dtype=_dtype_name(dtype), eod=optional_number("eod", eod, 0), row_len=row_len)

    if storage.is_remote(os.fspath(path)) and not stream:
        from tokenmill.loading.download import fetch_split

        stored, name, local = fetch_split(storage.resolve(path), split, cache_dir)
    else:
        stored, local = formats.find_dataset(path), None
        name = formats.choose_split(stored, split)
    opened = formats.open_split(stored, name, hints, local=local, stream=stream)
    with overlap.overlapping(opened.is_streamed):
        rows = cut_rows(opened, seq_len, row_len, pack, overlong)
    arguments: dict[str, Any] = {
        "seq_len": seq_len,
        "row_len": row_len,
        "pack": pack,
        "overlong": overlong,
        "stream": stream,
    }
    arguments |= {"dtype": hints.dtype, "eod": eod, "cache_dir": cache_dir}
    return Dataset(opened, rows, Location(stored.folder, list(stored.files), arguments))


def _dtype_name(dtype: DTypeLike | None) -> str | None:
    if dtype is None or isinstance(dtype, str):
        return dtype
    try:
        return np.dtype(dtype).name
    except TypeError:
        raise UsageError(f"dtype must be a name such as 'uint16', or a NumPy type, not {dtype!r}.") from None


def cut_rows(
    opened: OpenedSplit, seq_len: int | None, row_len: int | None, pack: str | None, overlong: str
) -> Rows | None:
    """Cut a split into rows. Return None for a stream that was given no length."""
    data, applied_overlong, plan = opened.data, None, None
    stored_pack = "concat" if data.row_ends is None else "best-fit"
    if row_len is None and data.row_len and seq_len in (None, data.row_len, data.row_len - 1):
        row_len = data.row_len
    if seq_len is None:
        if row_len is None and pack:
            raise UsageError(f"pack={pack!r} makes rows, so it needs seq_len=.")
        if row_len is None:
            return None
        seq_len = (data.seq_len if row_len == data.row_len else None) or row_len - 1
    row_len, pack = row_len or seq_len + 1, pack or stored_pack
    mixed = WrittenMix.of(opened.manifest)

    if (row_len, pack) == (data.row_len, stored_pack):
        data = replace(data, seq_len=seq_len)
    elif stored_pack == "best-fit":
        raise UsageError(
            f"This dataset was packed by best fit into rows of {data.row_len:,} tokens, and cannot be cut "
            "again. Leave out seq_len, row_len and pack, or open a store (`--format native`) of this text."
        )
    elif pack == "best-fit":
        data, any_overlong = _best_fit(opened, row_len, seq_len, overlong)
        applied_overlong = overlong if any_overlong else None
        plan = partial(_plan_again, opened.data, row_len, seq_len, overlong)
    else:
        data = _concat(opened, row_len, seq_len)
    if mixed and (row_len, pack) != (mixed.row_len, stored_pack):
        _warn_of_other_rows(mixed)
    geometry = Geometry(
        fingerprint=opened.fingerprint,
        split=opened.name,
        seq_len=seq_len,
        row_len=row_len,
        pack=pack,
        overlong=applied_overlong,
        rows=data.row_count or 0,
    )
    if opened.is_streamed and pack == "concat" and _separators_are_bounds(opened):
        data = replace(data, ends=None, origins=None)  # which spares the requests for the index
    return Rows(
        data=data,
        geometry=geometry,
        separator=opened.separator,
        pad=opened.pad,
        plan=plan,
        is_streamed=opened.is_streamed,
        is_mixed=mixed is not None,
        has_phases=mixed is not None and mixed.has_phases and opened.name == "train",
    )


def _warn_of_other_rows(mixed: WrittenMix) -> None:
    warnings.warn(
        f"`tokenmill mix` wrote this dataset as shuffled rows of {mixed.row_len:,} tokens, and other rows "
        f"join unrelated pieces of them. Open it with {mixed.arguments} and no pack, or mix it again for "
        "the length that you need.",
        stacklevel=_CALLER,
    )


def _separators_are_bounds(opened: OpenedSplit) -> bool:
    """Tell whether the build has counted that a separator ends every document, and occurs nowhere else."""
    manifest, tokenizer = opened.manifest, opened.tokenizer
    if manifest is None or tokenizer is None or manifest.command != "build" or opened.eod == opened.bos:
        return False
    counts = manifest.splits[opened.name].counts
    if manifest.row_len or manifest.tokenization.get("chat") or "trainer" in manifest.options:
        return False
    is_text = "text_bytes" in counts
    return is_text and opened.eod in tokenizer.special_tokens.values() and not counts.get("separators_inside")


def _plan_again(data: Split, row_len: int, seq_len: int, overlong: str) -> Split:
    return best_fit(data, row_len, seq_len, overlong)[0]


def _concat(opened: OpenedSplit, row_len: int, seq_len: int) -> Split:
    if opened.data.row_len and opened.manifest is None:
        warnings.warn(
            f"Rows of {opened.data.row_len:,} tokens are joined and cut to {row_len:,}. The files do not say "
            "whether each row continues the one before it; leave out seq_len to keep them as they are.",
            stacklevel=_CALLER,
        )
    return concat(opened.data, row_len, seq_len)[0]


def _best_fit(opened: OpenedSplit, row_len: int, seq_len: int, overlong: str) -> tuple[Split, bool]:
    """Return the rows, and whether any conversation was too long for one."""
    if opened.data.ends is None:
        raise UsageError(
            f"pack='best-fit' needs the bounds of documents, which these {opened.format} files do not keep. "
            "Open a store (`--format native`) of the same text."
        )
    data, drops = best_fit(opened.data, row_len, seq_len, overlong)
    if lost := drops.tokens.total():
        dropped = drops.documents.total() - drops.documents["empty"]
        warnings.warn(
            f"Of the conversations longer than a row of {row_len:,} tokens, {dropped:,} "
            f"{'was' if dropped == 1 else 'were'} dropped and {drops.truncated:,} truncated: "
            f"{plural(lost, 'token')} in all. Raise seq_len to keep them.",
            stacklevel=_CALLER,
        )
    return data, bool(lost)
