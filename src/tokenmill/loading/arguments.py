"""Checks of the arguments that users pass."""

import numbers
from collections.abc import Sequence

from tokenmill.errors import UsageError


def whole_number(name: str, value: object, least: int | None = None) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise UsageError(f"{name} must be a whole number, not {value!r}.")
    if least is not None and int(value) < least:
        raise UsageError(f"{name} must be at least {least}, not {value}.")
    return int(value)


def optional_number(name: str, value: object, least: int) -> int | None:
    return None if value is None else whole_number(name, value, least)


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise UsageError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
