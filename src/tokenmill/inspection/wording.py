"""Figures and phrases that the card, the report and the terminal share."""

from tokenmill.store.manifest import Manifest


def counted(count: int | None) -> str:
    return "unknown" if count is None else f"{count:,}"


def byte_size(size: int) -> str:
    power = min((len(str(size)) - 1) // 3, 4)
    return f"{size / 1000**power:.1f} {' kMGT'[power]}B" if power else f"{size} bytes"


def rule_name(rule: str) -> str:
    return rule.replace("_", " ")


def checks_made(manifest: Manifest) -> str | None:
    """How far the ids were compared with the reference tokenizer's, as a sentence."""
    splits = [split for split in manifest.splits.values() if not split.derived]
    checked = sum(split.counts.get("checked_documents", 0) for split in splits)
    if manifest.tokenization.get("engine") == "reference":
        return "The ids are from the reference, Hugging Face tokenizers."
    if checked:
        return f"The ids of {checked:,} documents were compared with the reference, Hugging Face tokenizers."
    return None
