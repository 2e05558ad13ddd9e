"""Figures and phrases that the card, the report and the terminal share."""

from collections.abc import Mapping, Sequence
from typing import Any


def counted(count: int | None) -> str:
    return "unknown" if count is None else f"{count:,}"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def byte_size(size: int) -> str:
    power = min((len(str(size)) - 1) // 3, 4)
    return f"{size / 1000**power:.1f} {' kMGT'[power]}B" if power else f"{size} bytes"


def rule_name(rule: str) -> str:
    return rule.replace("_", " ")


def checks_made(facts: Mapping[str, Any]) -> str | None:
    """How far the ids were compared with the reference tokenizer's, as a sentence."""
    if "reference" not in facts:
        return None
    if facts["engine"] == "reference":
        return f"Encoded by the reference, {facts['reference']}."
    compared = plural(facts["checked_documents"], "document")
    return f"Encoded by {facts['engine']}, with {compared} compared with the reference, {facts['reference']}."


def either_of(names: Sequence[str]) -> str:
    return " or ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
