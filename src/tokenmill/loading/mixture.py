"""Several datasets, drawn from in fixed proportions."""

import math
import numbers
from collections.abc import Mapping

from tokenmill.errors import UsageError
from tokenmill.loading import callers
from tokenmill.loading.blend import Blend
from tokenmill.loading.dataset import Dataset, NotForSFTTrainer, rows_of
from tokenmill.values import Count, parse_count


class Mixture(NotForSFTTrainer):
    """Draws rows from several datasets in fixed proportions. Give it to a `Loader`.

    Args:
        sources: A dataset and a weight, by name. A weight is a share of the rows; they need not add up to 1.
            The datasets must have the same `seq_len` and tokenizer.

    Example:
        web, code = (tokenmill.open(path, seq_len=2048) for path in ("web", "code"))
        mixture = tokenmill.Mixture({"web": (web, 0.7), "code": (code, 0.3)})
    """

    def __init__(self, sources: Mapping[str, tuple[Dataset, float]]) -> None:
        if not isinstance(sources, Mapping) or not sources:
            raise UsageError('A Mixture takes datasets and weights by name: {"web": (web, 0.7), ...}.')
        for name, source in sources.items():
            _check_source(name, source)
        total = math.fsum(weight for _, weight in sources.values())
        if not total:
            raise UsageError("A Mixture needs a source with a weight above 0.")
        self.datasets = {name: dataset for name, (dataset, _) in sources.items()}
        self.weights = {name: float(weight) / total for name, (_, weight) in sources.items()}
        self.seq_len = _common_seq_len(self.datasets)
        _check_tokenizers(self.datasets)

    def repeats(self, tokens: float) -> dict[str, float]:
        """Return how many times each source is read in a run of this many tokens, over all ranks."""
        if not _is_amount(tokens):
            raise UsageError(f"tokens must be a number such as 100e9, not {tokens!r}.")
        rows = tokens / self.seq_len
        return {name: rows * weight / len(self.datasets[name]) for name, weight in self.weights.items()}

    def __len__(self) -> int:
        # Trainer takes a TypeError for "no length", and would go on to fail with a message of its own.
        error = UsageError if callers.is_called_from("transformers.trainer") else TypeError
        raise error(
            "A Mixture has no length. Give it to a tokenmill.Loader, or for Trainer and DataLoader "
            "to tokenmill.torch.CausalLMDataset(mixture, tokens=...)."
        )

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"Mixture({', '.join(f'{name}: {weight:.4g}' for name, weight in self.weights.items())})"


def blend_of(data: Dataset | Mixture) -> Blend:
    if not isinstance(data, Mixture):
        return Blend({None: rows_of(data, "The dataset")}, {None: 1.0})
    # Sorted, so that ranks agree even if they list the sources in different orders.
    names = sorted(data.datasets)
    return Blend(
        {name: rows_of(data.datasets[name], name) for name in names},
        {name: data.weights[name] for name in names},
    )


def count_tokens(name: str, value: Count) -> int:
    try:
        return parse_count(name, value)
    except UsageError:  # which speaks of a flag
        raise UsageError(f"{name} takes a count of tokens, such as 500e6 or '1.5B', not {value!r}.") from None


def _is_amount(value: object) -> bool:
    return isinstance(value, numbers.Real) and 0 <= float(value) < math.inf


def _check_source(name: object, source: object) -> None:
    if not isinstance(name, str) or not name:
        raise UsageError(f"A source's name must be a string that is not empty, not {name!r}.")
    if not isinstance(source, tuple | list) or len(source) != 2:
        raise UsageError(f"The source {name!r} must be a pair: (dataset, weight).")
    rows_of(source[0], f"The source {name!r}")
    if not _is_amount(source[1]):
        raise UsageError(f"The weight of {name!r} must be a finite number, 0 or more, not {source[1]!r}.")


def _common_seq_len(datasets: Mapping[str, Dataset]) -> int:
    lengths = {dataset.seq_len or 0 for dataset in datasets.values()}
    if len(lengths) > 1:
        listed = ", ".join(f"{name!r} has {dataset.seq_len}" for name, dataset in datasets.items())
        raise UsageError(f"The sources differ in seq_len: {listed}. Open them all with the same one.")
    return lengths.pop()


def _check_tokenizers(datasets: Mapping[str, Dataset]) -> None:
    known = {name: dataset._tokenizer for name, dataset in datasets.items() if dataset._tokenizer}
    if len({tokenizer.vocabulary_hash for tokenizer in known.values()}) > 1:
        listed = ", ".join(f"{name!r} has {tokenizer.name}" for name, tokenizer in known.items())
        raise UsageError(
            f"The sources have different tokenizers, so their ids mean different things: {listed}. "
            "Build them all with the same one."
        )
