"""From rows to a batch: inputs, labels, and what attention needs to keep documents apart."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import DTypeLike

from tokenmill.dataset import buffers
from tokenmill.dataset.columns import Array, Ints, for_groups
from tokenmill.errors import TokenmillError
from tokenmill.loading.rows import Flags, Rows
from tokenmill.loading.sampler import FILLER

TrainingBatch = dict[str, Array]

IGNORED = -100
EXTRAS = ("position_ids", "segment_ids", "cu_seqlens")


def read_batch(
    data: Mapping[int, Rows],
    sources: Ints,
    rows: Ints,
    *,
    shift: bool,
    extras: Sequence[str],
    dtype: DTypeLike,
) -> TrainingBatch:
    """Read rows into a training batch.

    `data` holds the rows of each source by its number. `cu_seqlens` is int32 whatever the `dtype`.
    """
    first = int(sources[0])
    if first in data and (sources == first).all():
        planes = _read_planes(data[first], rows, shift, bool(extras), dtype)
    else:
        planes = _filler_planes(next(iter(data.values())), len(rows), bool(extras), dtype)

        def fill(source: int, chosen: Ints) -> None:
            if source in data:
                parts = _read_planes(data[source], rows[chosen], shift, bool(extras), dtype)
                for plane, part in zip(planes, parts, strict=True):
                    plane[chosen] = part
            elif source != FILLER:
                raise TokenmillError(
                    "That step holds rows of a source that has since been removed. "
                    "Put it in the Mixture with the weight 0 to read them."
                )

        for_groups(fill, sources)
    batch = {"input_ids": planes[0], "labels": planes[1]}
    return batch | {name: _extra(name, planes[2], planes[3], dtype) for name in extras}


def _filled(shape: tuple[int, ...], values: Array | int, dtype: DTypeLike) -> Array:
    plane = buffers.empty(shape, dtype)
    plane[:] = values
    return plane


def _filler_planes(like: Rows, count: int, with_bounds: bool, dtype: DTypeLike) -> list[Array]:
    shape = count, like.geometry.seq_len
    planes = [_filled(shape, like.pad, dtype), _filled(shape, IGNORED, dtype)]
    if with_bounds:
        planes += [np.tile(np.arange(shape[1]) == 0, (count, 1)), np.ones(shape, bool)]
    return planes


def _read_planes(data: Rows, rows: Ints, shift: bool, with_bounds: bool, dtype: DTypeLike) -> list[Array]:
    """Return input ids and labels; then, with bounds, where segments begin and where the padding is."""
    places, width = data.locate(rows), data.geometry.seq_len
    tokens, padding = data.tokens(places), data.padding(places)
    keeps_documents_apart = data.data.row_ends is not None
    begins = data.beginnings(places, tokens) if with_bounds or keeps_documents_apart else None

    # Ids are below 2**31, so a change of sign alone needs no copy.
    ids = tokens.view(np.int32) if tokens.dtype == np.uint32 else tokens
    targets = slice(int(shift), width + shift)
    labelled = ids[:, targets].shape[1]
    labels = buffers.empty((len(rows), width), dtype)
    labels[:, :labelled], labels[:, labelled:] = ids[:, targets], IGNORED
    for untrained in (padding, data.masked(places), begins if keeps_documents_apart else None):
        if untrained is not None:
            np.copyto(labels[:, :labelled], IGNORED, where=untrained[:, targets])

    is_ready = ids.shape == labels.shape and ids.dtype == labels.dtype and ids.flags.c_contiguous
    planes = [ids if is_ready else _filled(labels.shape, ids[:, :width], dtype), labels]
    if with_bounds and begins is not None:
        planes += [begins[:, :width], np.zeros(labels.shape, bool) if padding is None else padding[:, :width]]
    return planes


def running_positions(begins: Flags, dtype: DTypeLike) -> Array:
    """Count from 0 wherever a segment begins, as one does at the start of each row."""
    starts = np.flatnonzero(begins)
    steps = _filled((begins.size,), 1, dtype)
    steps[starts] = 1 - np.diff(starts, prepend=-1)
    return np.cumsum(steps, dtype=dtype, out=steps).reshape(begins.shape)


def _extra(name: str, begins: Flags, padding: Flags, dtype: DTypeLike) -> Array:
    if name == "position_ids":
        return running_positions(begins, dtype)
    bounds = np.append(np.flatnonzero(begins), begins.size).astype(np.int32)
    if name == "cu_seqlens":
        return bounds
    starts = bounds[:-1]
    rows, columns = np.divmod(starts, begins.shape[1])
    numbers = np.arange(1, len(starts) + 1) - np.flatnonzero(columns == 0)[rows]
    steps = _filled((begins.size,), 0, dtype)
    steps[starts] = np.diff(np.where(padding[rows, columns], 0, numbers), prepend=0)
    return np.cumsum(steps, dtype=dtype, out=steps).reshape(begins.shape)
