"""`show --step`: the rows that a training step saw, from a loader's saved state."""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tokenmill import storage
from tokenmill.errors import TokenmillError
from tokenmill.inspection.passages import Passage
from tokenmill.inspection.showing import in_rows, passage_at
from tokenmill.inspection.subject import Subject
from tokenmill.loading.rows import Geometry
from tokenmill.loading.state import rows_seen
from tokenmill.store.split import OpenedSplit


def _read_state(file: str) -> Any:
    try:
        return json.loads(storage.read_bytes(storage.resolve(file)))
    except (ValueError, RecursionError):
        raise TokenmillError(
            f"{storage.redact(file)} is not JSON. Save the state with json.dump(loader.state_dict(), file)."
        ) from None


def _as_trained(subject: Subject, geometry: Geometry) -> OpenedSplit | None:
    """The split that a source was, cut as it was cut. None if it is not in this dataset."""
    manifest = subject.manifest
    for name, files in subject.stored.files.items():
        if files and (manifest is None or manifest.splits[name].fingerprint == geometry.fingerprint):
            split = subject.open(name)
            if split.fingerprint == geometry.fingerprint:
                return in_rows(
                    split, geometry.seq_len, geometry.row_len, geometry.pack, geometry.overlong or "drop"
                )
    return None


def step_passages(
    subject: Subject, state_file: str, step: int, places: Sequence[int], limit: int
) -> list[Passage | str]:
    """The global batch, or those `places` in it. A row that cannot be shown gets a line that says why."""
    seen = rows_seen(_read_state(state_file), step)
    splits = [_as_trained(subject, source.geometry) for source in seen.sources]
    if not any(splits):
        raise TokenmillError(
            f"The run of {storage.redact(state_file)} did not train on {subject.shown}: the fingerprints "
            "differ. Give the dataset that it used, and for foreign files the same --source-dtype."
        )
    batch = [(rank, row) for rank, rows in enumerate(seen.ranks) for row in rows]
    if max(places, default=0) >= len(batch):
        raise TokenmillError(f"Step {step} has no row {max(places)}: it has {len(batch)}, counted from 0.")
    found: list[Passage | str] = []
    for place in places or range(len(batch)):
        rank, taken = batch[place]
        title = f"step {step}, rank {rank}, batch row {place}"
        if taken is None:
            found.append(f"{title}: a filler, not trained")
            continue
        (source, row), name = taken, seen.sources[taken[0]].name
        title += "" if name is None else f", source {name}"
        if split := splits[source]:
            passage = passage_at(split, row, limit)
            found.append(replace(passage, title=f"{title}, {passage.title}"))
        else:
            found.append(f"{title}, row {row}: in another dataset, which `show` can be given too")
    return found
