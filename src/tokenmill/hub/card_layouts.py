"""Each format's bytes, in words, for the card."""

from tokenmill.dataset.manifest import Manifest

READERS = {
    "native": "tokenmill or NumPy",
    "forager": "Data Forager",
    "raw": "oxidizr (uint32), nanoGPT (uint16) or NumPy",
    "arrayrecord": "Grain",
    "megatron": "Megatron-LM and GPT-NeoX",
    "llmc": "llm.c",
    "datatrove": "datatrove and nanotron",
    "parquet": "Hugging Face datasets and TRL",
}

_LAYOUTS = {
    "native": (
        "A `.tokens` file holds whole documents end to end, as {dtype} ids with no header. The `.docs` file "
        "beside it takes 24 bytes a document: first every document's exclusive end (int64, in tokens from "
        "the start of the shard), then every document's source line (uint64), source file (uint32) and flags "
        "(uint32)."
    ),
    "forager": (
        "The files in `tokenized-samples` hold rows of {row_len} {dtype} ids with no header. "
        "`index/file_location.txt` lists those files, and `index/sample_locations.bin` holds three uint64 a "
        "row: file number, byte offset and byte length."
    ),
    "raw": "A `.bin` file holds {dtype} ids end to end, with no header.",
    "arrayrecord": "Each record is one row: {row_len} {dtype} ids as bare bytes, not a `tf.train.Example`.",
    "megatron": (
        "A `.bin` file holds whole documents end to end, as {dtype} ids with no header. Its `.idx` has a "
        "34-byte header (`MMIDIDX`, version, type code and two counts), then each document's length (int32, "
        "in tokens), then each one's start (int64, in bytes), then the document numbers (int64)."
    ),
    "llmc": (
        "A shard begins with 256 int32: a magic number, a version, the number of tokens, and zeros. "
        "The {dtype} ids follow. Documents run on from one shard into the next."
    ),
    "datatrove": (
        "A `.ds` file holds {dtype} ids with no header. Its `.ds.index` holds each document's exclusive end "
        "(uint64, in tokens), and its `.ds.metadata` names the tokenizer and the bytes a token."
    ),
    "parquet": "The column `input_ids` holds one {unit} in each list of {dtype} ids, without padding.",
}

_MASKS = {
    "native": "A `.mask` file has a byte for each token: 1 where it is trained, else 0.",
    "forager": (
        "Each row is followed by its `loss_mask`, a byte for each token, in which **1 means ignore**. "
        "`index/sample_schema.json` gives the offsets."
    ),
    "datatrove": (
        "A `.ds.loss` file has a byte for each token: 1 where it is trained, else 0. "
        "datatrove's reader does not apply it."
    ),
    "parquet": "`labels` holds the same ids, unshifted, with -100 where a token is not trained.",
}


def stores_mask(manifest: Manifest, split: str) -> bool:
    """Forager and Parquet also use their mask for the padding and bounds of best-fit rows."""
    best_fit = manifest.pack == "best-fit" and manifest.format in ("forager", "parquet")
    return manifest.splits[split].has_mask or best_fit


def describe(manifest: Manifest) -> list[str]:
    layout = _LAYOUTS[manifest.format].format(
        dtype=manifest.dtype,
        row_len=f"{manifest.row_len or 0:,}",
        unit="row" if manifest.row_len else "document",
    )
    if manifest.format in _MASKS and any(stores_mask(manifest, split) for split in manifest.splits):
        layout += " " + _MASKS[manifest.format]
    if manifest.row_len is None:
        return [layout]
    if manifest.pack != "best-fit":
        return [layout, f"Documents are joined and cut into disjoint rows of {manifest.row_len:,} tokens."]
    bounds = (
        "`seq_lengths` gives the length of each document in a row."
        if manifest.format == "parquet"
        else "The rest of a row is padding. `.row_ends` and `.document_ends` hold the exclusive end of "
        "each row and each document (int64, in tokens, padding not counted)."
    )
    return [layout, f"Whole documents are fitted into rows of {manifest.row_len:,} tokens. {bounds}"]
