"""Records through a whole build, and what came of them. The sample records in the tests are model-written."""

import csv
import json
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.parquet as pq

import tokenmill
from support.chat import decode, trained_runs
from support.pipeline import documents, read_split

INPUT_FORMATS = ("jsonl", "json", "csv", "parquet", "arrow", "iterable", "table")


def saved(folder, records, kind="jsonl", name="in"):
    """Return the records as an input of one of `INPUT_FORMATS`."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name}.{kind}"
    if kind == "iterable":
        return iter(records)
    if kind == "jsonl":
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    elif kind == "json":
        path.write_text(json.dumps(records, indent=1))
    elif kind == "csv":
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, dict.fromkeys(key for record in records for key in record))
            writer.writeheader()
            writer.writerows(records)
    else:
        table = pa.Table.from_struct_array(pa.array(records))
        if kind == "table":
            return table
        if kind == "parquet":
            pq.write_table(table, path, row_group_size=50)
        else:
            with pa.ipc.new_file(path, table.schema) as writer:
                writer.write_table(table)
    return path


@dataclass
class Built:
    out: object
    manifest: object
    tokenizer: str

    def texts(self, split="train"):
        return [decode(ids, self.tokenizer) for ids in documents(self.out, split)]

    def trained(self, split="train"):
        """The runs of trained text in each document."""
        if read_split(self.out, split).mask is None:
            return [[text] for text in self.texts(split)]
        pairs = zip(documents(self.out, split), documents(self.out, split, "mask"), strict=True)
        return [trained_runs(ids, mask, self.tokenizer) for ids, mask in pairs]

    @property
    def notices(self):
        """Those about the data. SmolLM2 draws one about itself."""
        return [notice for notice in self.manifest.notices if not notice.startswith("transformers 5")]

    @property
    def fields(self):
        return self.manifest.tokenization["records"]

    def dropped(self, split="train"):
        return self.manifest.splits[split].document_accounts.dropped


def build(folder, inputs, tokenizer="qwen3", out="out", **options):
    """A list of records is saved as JSON lines first."""
    if isinstance(inputs, list) and isinstance(inputs[0], dict | list):
        inputs = saved(folder, inputs)
    manifest = tokenmill.build(inputs, folder / out, tokenizer=tokenizer, **options)
    return Built(folder / out, manifest, tokenizer)
