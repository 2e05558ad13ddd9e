"""The ceiling: gigatoken on text that is already in memory. Prints the seconds of the encoding alone.

engine_in_memory.py TOKENIZER_JSON INPUT
"""

import sys
import time

import awkward as ak
import gigatoken
import pyarrow.json

tokenizer = gigatoken.Tokenizer(sys.argv[1])
table = pyarrow.json.read_json(sys.argv[2], pyarrow.json.ReadOptions(block_size=16 << 20))
texts = ak.from_arrow(table["text"].combine_chunks())
texts = ak.to_packed(ak.drop_none(texts))
start = time.perf_counter()
tokenizer.encode_batch(texts)
print(time.perf_counter() - start)
