"""Reading the values of options, which come as text from a shell and as numbers or mappings from Python."""

import operator
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

from tokenmill.errors import UsageError

Count = int | float | str

_COUNT = re.compile(r"(\d[\d_]*\.?\d*(?:e\d{1,2})?)\s*([KMBGT]|[KMG]B)?", re.IGNORECASE)
_POWERS = {"K": 3, "M": 6, "B": 9, "G": 9, "T": 12}
_SPLIT_NAME = re.compile(r"\w[\w.-]*", re.ASCII)


def flag(keyword: str) -> str:
    return "--" + keyword.replace("_", "-")


def parse_count(keyword: str, value: Count, least: int = 1) -> int:
    match = _COUNT.fullmatch(str(value).strip().replace("e+", "e"))
    if match:
        number = Decimal(match[1].replace("_", "")).scaleb(_POWERS[match[2][0].upper()] if match[2] else 0)
        if number == int(number) and least <= number < 1 << 63:
            return int(number)
    raise UsageError(
        f"{flag(keyword)} takes a whole number from {least} up, such as 4096, 10M or 1.5B, not {value!r}."
    )


def optional_count(keyword: str, value: Count | None) -> int | None:
    return None if value is None else parse_count(keyword, value)


def parse_seed(keyword: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise UsageError(f"{flag(keyword)} takes a whole number, not {value!r}.") from None


def either(keyword: str, value: Any, alias: str, aliased: Any, default: Any = None) -> Any:
    """The value of an option that has two names."""
    if aliased is not None and value not in (default, aliased):
        raise UsageError(f"{alias} is another name for {keyword}. Give only one of them.")
    return value if aliased is None else aliased


def check_choice(keyword: str, value: Any, choices: Sequence[Any]) -> None:
    if value not in choices:
        named = ", ".join(choice for choice in choices if choice)
        raise UsageError(f"{flag(keyword)} takes one of {named}, not {value!r}.")


def _by_split(keyword: str, value: str | Mapping[str, Any], example: str) -> dict[str, Any]:
    pairs = (
        value.items()
        if isinstance(value, Mapping)
        else [item.partition("=")[::2] for item in str(value).split(",")]
    )
    parsed = {str(name).strip(): item for name, item in pairs}
    if (
        not parsed
        or len(parsed) < len(pairs)
        or "" in parsed.values()
        or not all(map(_SPLIT_NAME.fullmatch, parsed))
    ):
        raise UsageError(f"{flag(keyword)} takes each split once, as in {example}, not {value!r}.")
    return parsed


def parse_ratios(value: str | Mapping[str, float]) -> dict[str, float]:
    example = "train=0.98,val=0.02"
    texts = _by_split("split_ratios", value, example)
    try:
        ratios = {name: float(share) for name, share in texts.items()}
    except (TypeError, ValueError):
        ratios = {}
    if not (all(share > 0 for share in ratios.values()) and abs(sum(ratios.values()) - 1) <= 1e-6):
        raise UsageError(
            f"--split-ratios takes positive shares that add up to 1, as in {example}, not {value!r}."
        )
    return ratios


def parse_budget(value: Count | Mapping[str, Count]) -> int | dict[str, int]:
    if isinstance(value, Mapping) or (isinstance(value, str) and "=" in value):
        counts = _by_split("max_tokens", value, "train=32B,val=10M")
        return {name: parse_count("max_tokens", count) for name, count in counts.items()}
    return parse_count("max_tokens", value)


def spelled(value: Any) -> Any:
    """A mapping as it is typed on the command line, which also keeps its order through JSON."""
    return ",".join(f"{name}={item}" for name, item in value.items()) if isinstance(value, dict) else value


def parse_names(value: str | Sequence[str] | None) -> list[str] | None:
    if isinstance(value, str):
        return [name.strip() for name in value.split(",")]
    return None if value is None else list(value)
