"""Every format. A new one is a module and a line here."""

from tokenmill.formats import arrayrecord, datatrove, forager, llmc, megatron, native, parquet, raw
from tokenmill.formats.base import Format

# In the order of recognition: those whose files are also called `.bin` come before `raw`.
FORMATS: dict[str, Format] = {
    module.FORMAT.name: module.FORMAT
    for module in (native, forager, megatron, datatrove, arrayrecord, llmc, raw, parquet)
}
