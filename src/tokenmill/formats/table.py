"""Every output format, by the names in `options.OUTPUT_FORMATS`."""

from importlib import import_module

from tokenmill.dataset.manifest import Manifest
from tokenmill.formats.base import Format
from tokenmill.options import OUTPUT_FORMATS

FORMATS: dict[str, Format] = {
    name: import_module(f"tokenmill.formats.{name}").FORMAT for name in OUTPUT_FORMATS
}


def format_of(manifest: Manifest) -> Format:
    return FORMATS[manifest.format].variant(has_rows=manifest.row_len is not None)
