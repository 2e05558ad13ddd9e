"""The files beside a tokenizer.json, which name its tokens' roles and hold its chat templates."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from tokenmill import storage
from tokenmill.errors import TokenmillError

COMPANIONS = ("tokenizer_config.json", "special_tokens_map.json", "config.json", "chat_template.jinja")


@dataclass(frozen=True)
class Config:
    tokens: dict[str, str | None] = field(default_factory=dict)  # "eos_token": its text; None: there is none
    model_ids: dict[str, int] = field(default_factory=dict)  # "eos_token": the id in the model's config.json
    adds_bos: bool = False
    chat_templates: dict[str, str] = field(default_factory=dict)


def _read_text(folder: str, name: str) -> str | None:
    path = storage.join(folder, name)
    try:
        # transformers reads these in text mode, which turns CRLF into LF.
        return re.sub("\r\n?", "\n", storage.read_bytes(path).decode("utf-8-sig"))
    except FileNotFoundError:
        return None
    except (OSError, ValueError) as error:
        raise _damaged(path, error) from None


def _damaged(path: str, problem: object) -> TokenmillError:
    return TokenmillError(f"Cannot read {storage.redact(path)} ({problem}). Copy it again from the original.")


def _read_object(folder: str, name: str) -> dict[str, Any]:
    text = _read_text(folder, name)
    try:
        value = {} if text is None else json.loads(text)
    except ValueError as error:
        raise _damaged(storage.join(folder, name), error) from None
    if not isinstance(value, dict):
        raise _damaged(storage.join(folder, name), "it is no JSON object")
    return value


def _named_tokens(settings: dict[str, Any]) -> dict[str, str | None]:
    extra = settings.get("extra_special_tokens")
    named = {
        key: value.get("content") if isinstance(value, dict) else value
        for key, value in (settings | (extra if isinstance(extra, dict) else {})).items()
    }
    return {
        key: text for key, text in named.items() if key.endswith("_token") and isinstance(text, str | None)
    }


def _chat_templates(folder: str, stated: Any) -> dict[str, str]:
    """Template files take the place of what tokenizer_config.json states."""
    extra = "additional_chat_templates"
    names = {
        name.removesuffix(".jinja"): f"{extra}/{name}" for name in storage.list_files(f"{folder}/{extra}")
    }
    names["default"] = "chat_template.jinja"
    files = {key: _read_text(folder, name) for key, name in names.items() if name.endswith(".jinja")}
    if found := {key: text for key, text in files.items() if text}:
        return found
    if isinstance(stated, list):
        stated = {item.get("name"): item.get("template") for item in stated if isinstance(item, dict)}
    templates = stated if isinstance(stated, dict) else {"default": stated}
    return {str(key): text for key, text in templates.items() if isinstance(text, str)}


def read_config(folder: str) -> Config:
    settings = _read_object(folder, "tokenizer_config.json")
    tokens = _named_tokens(settings)
    older = _named_tokens(_read_object(folder, "special_tokens_map.json"))
    model = _read_object(folder, "config.json")
    ids = {key: model.get(f"{key}_id") for key in ("bos_token", "eos_token", "pad_token")}
    return Config(
        # As in transformers, the older file wins unless tokenizer_config.json lists the added tokens.
        tokens=older | tokens if "added_tokens_decoder" in settings else tokens | older,
        model_ids={key: id for key, id in ids.items() if isinstance(id, int)},
        adds_bos=settings.get("add_bos_token") is True,
        chat_templates=_chat_templates(folder, settings.get("chat_template")),
    )
