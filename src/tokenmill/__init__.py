"""Turn text into pre-tokenized, packed datasets for training language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tokenmill._version import __version__
from tokenmill.errors import TokenmillError

if TYPE_CHECKING:
    from tokenmill.loading import Loader, Mixture, open
    from tokenmill.pipeline.building import build
    from tokenmill.pipeline.converting import convert

# Loaded on first use, so that a trainer never imports a tokenizer and `--help` imports nothing.
_HOMES = {
    "build": "pipeline.building",
    "convert": "pipeline.converting",
    "open": "loading",
    "Loader": "loading",
    "Mixture": "loading",
}

__all__ = ["Loader", "Mixture", "TokenmillError", "__version__", "build", "convert", "open"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tokenmill' has no attribute {name!r}")
    return getattr(import_module(f"tokenmill.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
