"""gigatoken_script.py for more input than fits in memory: a JSONL file at a time.

gigatoken_loop_script.py TOKENIZER_JSON EOD OUT INPUT...
"""

import sys

import awkward as ak
import gigatoken
import numpy as np

tokenizer, eod, out, *inputs = sys.argv[1:]
engine = gigatoken.Tokenizer(tokenizer)
with open(out, "wb") as file:
    for path in inputs:
        documents = engine.encode_files(gigatoken.JsonlFileSource([path]))
        ends = np.cumsum(ak.to_numpy(ak.num(documents)))
        np.insert(ak.to_numpy(ak.flatten(documents)), ends, int(eod)).tofile(file)
