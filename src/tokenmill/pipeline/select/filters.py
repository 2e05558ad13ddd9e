"""Every reason to drop a document. A new filter is a function and a line in `DROP_REASONS`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokenmill.dataset.columns import Array, Ints
from tokenmill.dataset.manifest import DROP_LISTS
from tokenmill.options import BuildOptions


@dataclass(frozen=True)
class Candidates:
    """The documents of a batch, as a filter sees them."""

    texts: Any  # an Arrow array of strings. A conversation's is as its template rendered it
    tokens: Ints  # how many each has. A text's BOS and separator are not counted
    trained_tokens: Ints
    is_flagged: Any = False  # for each, whether its record says not to train on it
    is_contaminated: Any = False


@dataclass(frozen=True)
class DropReason:
    name: str  # its key in the manifest's accounts
    description: str  # follows a count, where a split is empty
    # Which candidates to drop, as booleans. None: another step applies this reason.
    drops: Callable[[Candidates, BuildOptions], Any] | None = None
    warning: str | None = None  # is given the count


def _is_empty(candidates: Candidates, options: BuildOptions) -> Any:
    return candidates.tokens == 0


def _has_nothing_to_train(candidates: Candidates, options: BuildOptions) -> Any:
    return candidates.trained_tokens == 0


# The first filter that drops a document gives the reason.
DROP_REASONS = (
    DropReason("filtered", "left out by --where"),
    DropReason("empty", "empty", _is_empty),
    DropReason(
        "rejected",
        "rejected as bad",
        warning=f"Bad lines left out: {{:,}}. They are listed in {DROP_LISTS['rejected']}.",
    ),
    DropReason(
        "marked_not_to_train",
        "marked as not to be trained on",
        lambda candidates, options: candidates.is_flagged,
        'Conversations dropped for a mark such as "label": false: {:,}.',
    ),
    DropReason(
        "nothing_to_train",
        "with nothing to train on",
        _has_nothing_to_train,
        "Conversations dropped for having nothing to train on: {:,}.",
    ),
    DropReason(
        "contaminated",
        "left out by --decontaminate",
        lambda candidates, options: candidates.is_contaminated,
        f"Documents that quote a benchmark, left out: {{:,}}. See {DROP_LISTS['contaminated']}.",
    ),
    DropReason("duplicate", "dropped as duplicates"),
    DropReason(
        "overlong",
        "longer than a row (raise --seq-len, or pass --overlong truncate)",
        warning="Conversations dropped for being longer than a row: {:,}. "
        "Raise --seq-len, or pass --overlong truncate.",
    ),
)

# A ledger holds a document's outcome as its place in this list.
OUTCOMES = ("kept", *(reason.name for reason in DROP_REASONS))
KEPT, EMPTY, REJECTED, DUPLICATE = map(OUTCOMES.index, ("kept", "empty", "rejected", "duplicate"))
FILTERED, CONTAMINATED = map(OUTCOMES.index, ("filtered", "contaminated"))


def apply_filters(candidates: Candidates, options: BuildOptions) -> Array:
    """Return each candidate's outcome."""
    outcomes = np.full(len(candidates.tokens), KEPT, np.uint8)
    for reason in DROP_REASONS:
        if reason.drops is not None:
            is_dropped = np.asarray(reason.drops(candidates, options), bool)
            outcomes[is_dropped & (outcomes == KEPT)] = OUTCOMES.index(reason.name)
    return outcomes
