"""MosaicML's MDS, as LLM Foundry reads it: rows in the column `tokens`, or else documents as `turns`."""

from dataclasses import replace

from tokenmill.formats.base import CardText, Format
from tokenmill.formats.listings import LISTING
from tokenmill.formats.mds import reading, writing

_LAYOUT = (
    "A shard holds a uint32 count of samples, that many uint32 byte offsets and one more, its settings as "
    "JSON, and the samples. `index.json` lists a split's shards. "
)
_CODE = """
from streaming import StreamingDataset

samples = StreamingDataset(local=f"{{path}}/{split}", batch_size=1)
"""
_TURNS_CARD = CardText(
    readers="MosaicML Streaming and LLM Foundry",
    layout=_LAYOUT
    + (
        "A sample is one document, in the JSON column `turns`. Each turn's `input_ids` are not trained, and "
        f"the `labels` that follow them are. Untrained ids after the last turn are its `{writing.REST}`."
    ),
    library="Streaming (`pip install mosaicml-streaming`)",
    code=_CODE + 'ids = [id for turn in samples[0]["turns"] for part in turn.values() for id in part]',
)
_ROWS_CARD = replace(
    _TURNS_CARD,
    layout=_LAYOUT + "A sample is one row of {row_len} {dtype} ids, in the column `tokens`.",
    code=_CODE + 'ids = samples[0]["tokens"]',
)

FORMAT = Format(
    name="mds",
    suffixes=(reading.SUFFIX,),
    card=_TURNS_CARD,
    is_mapped=False,
    shards_stand_alone=False,
    dtypes=("uint16", "int32"),
    default_dtypes=("int32",),
    rows="optional",
    holds_mask=True,
    trainer_reads_mask=True,
    holds_bounds=True,
    shard_tokens=4_000_000,  # tokenmill decodes a whole shard of JSON to read any of it
    with_rows={
        "card": _ROWS_CARD,
        "holds_mask": False,
        "trainer_reads_mask": False,
        "shard_tokens": 16_000_000,
    },
    shard_names=lambda target, shard: [writing.shard_name(target, shard)],
    write=writing.write,
    index_names=lambda target, shards: [f"{target.name}/{LISTING}"],
    listing=writing.listing,
    recognise=reading.recognise,
    read=reading.read,
    check_index=reading.check_index,
)
