"""The layout options that `build` and `convert` share, checked against the format."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenmill.errors import UsageError
from tokenmill.formats import FORMATS
from tokenmill.formats.base import Format
from tokenmill.options import OutputOptions
from tokenmill.values import flag, parse_dtype

COMBINED = "combined"


@dataclass(frozen=True, kw_only=True)
class OutputLayout(OutputOptions):
    """The output options, with what follows from them and the format."""

    @property
    def spec(self) -> Format:
        return FORMATS[self.format]

    @property
    def geometry(self) -> tuple[int, int] | None:
        """The stored width and the trainer's length, if there are rows."""
        if self.row_len is not None:
            return self.row_len, self.seq_len or self.row_len - self.spec.extra_token
        return None if self.seq_len is None else (self.seq_len + self.spec.extra_token, self.seq_len)

    def packing(self, has_conversations: bool) -> str | None:
        if self.geometry is None:
            return None
        return self.pack or ("best-fit" if has_conversations and self.spec.trainer_reads_mask else "concat")

    @property
    def needs_bounds(self) -> bool:
        return self.shuffle or self.pack == "best-fit" or (self.spec.holds_bounds and self.geometry is None)


def check_layout(layout: OutputLayout) -> None:
    """Refuse what the format cannot hold, or its trainer would misread."""
    spec, name = layout.spec, f"--format {layout.format}"
    if layout.dtype is not None and layout.dtype not in spec.dtypes:
        raise UsageError(f"{name} cannot hold {layout.dtype}. Use --dtype {' or '.join(spec.dtypes)}.")
    if layout.compression is not None and layout.compression not in spec.compressions:
        remedy = f"Use {' or '.join(spec.compressions)}." if spec.compressions else "Leave the option out."
        raise UsageError(f"{name} has no --compression {layout.compression}. {remedy}")
    _check_rows(layout)
    spec.check_options(layout)


def _check_rows(layout: OutputLayout) -> None:
    spec, name, geometry = layout.spec, f"--format {layout.format}", layout.geometry
    packed = {"pack": layout.pack == "best-fit", "remainder": layout.remainder == "pad"}
    for keyword, given in {"seq_len": layout.seq_len, "row_len": layout.row_len, **packed}.items():
        if given and spec.rows == "never":
            raise UsageError(
                f"{name} stores whole documents, which its reader cuts into rows at training time, so "
                f"{flag(keyword)} does not apply. Leave it out, or choose a format with "
                "rows, such as forager."
            )
    if geometry is None:
        askers = {
            name: spec.rows == "required",
            "--pack best-fit": packed["pack"],
            "--remainder pad": packed["remainder"],
        }
        for asker in filter(askers.__getitem__, askers):
            raise UsageError(f"{asker} makes rows, so it needs --seq-len, the trainer's sequence length.")
        return
    if packed["pack"] and not spec.allows_best_fit:
        raise UsageError(
            f"{name} is read as one stream, so the padding of --pack best-fit would be "
            "trained on. Use concat."
        )
    row_len, seq_len = geometry
    if row_len - seq_len not in (0, 1) or seq_len < 1 or row_len >= 1 << 31:
        raise UsageError(
            f"A row of {row_len:,} tokens cannot serve a sequence length of {seq_len:,}: --row-len is "
            "--seq-len or one more, and below 2**31."
        )


def check_split_names(layout: OutputLayout, names: Sequence[str]) -> None:
    if layout.combined and COMBINED in names:
        raise UsageError(f"--combined adds a split named {COMBINED!r}, and there is one already. Rename it.")
    if len({name.lower() for name in names}) < len(names):
        raise UsageError(
            f"The splits {', '.join(names)} would share files on a disk that ignores case. Rename one."
        )
    for name in names:
        layout.spec.check_split_name(name)


def choose_dtype(layout: OutputLayout, vocab_size: int) -> np.dtype[Any]:
    def holds(name: str) -> bool:
        return vocab_size - 1 <= np.iinfo(name).max

    for name in [layout.dtype] if layout.dtype else layout.spec.default_dtypes:
        if holds(name):
            return parse_dtype(name)
    wider = " or ".join(filter(holds, layout.spec.dtypes))
    raise UsageError(
        f"{name} cannot hold the highest token id, {vocab_size - 1:,}. "
        + (f"Use --dtype {wider}." if wider else f"No type of --format {layout.format} can.")
    )
