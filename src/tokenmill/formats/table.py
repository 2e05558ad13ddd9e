"""Every output format, by the names in `options.OUTPUT_FORMATS`."""

from importlib import import_module

from tokenmill.formats.base import Format
from tokenmill.options import OUTPUT_FORMATS

FORMATS: dict[str, Format] = {
    name: import_module(f"tokenmill.formats.{name}").FORMAT for name in OUTPUT_FORMATS
}
