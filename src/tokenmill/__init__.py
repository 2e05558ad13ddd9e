"""Turn text into pre-tokenized, packed datasets for training language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tokenmill._version import __version__
from tokenmill.errors import TokenmillError

if TYPE_CHECKING:
    from tokenmill.loading.loader import Loader
    from tokenmill.loading.mixture import Mixture
    from tokenmill.loading.open import open
    from tokenmill.pipeline.build import build
    from tokenmill.pipeline.convert import convert
    from tokenmill.pipeline.mix import mix

# Loaded on first use, so that a trainer never imports a tokenizer and `--help` imports nothing.
_MODULES = {
    "build": "pipeline.build",
    "convert": "pipeline.convert",
    "mix": "pipeline.mix",
    "open": "loading.open",
    "Loader": "loading.loader",
    "Mixture": "loading.mixture",
}

__all__ = ["Loader", "Mixture", "TokenmillError", "__version__", "build", "convert", "mix", "open"]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'tokenmill' has no attribute {name!r}")
    return getattr(import_module(f"tokenmill.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(__all__)
