"""The fastest peer: all in memory, with no checks and no resume.

gigatoken_script.py TOKENIZER_JSON EOD OUT INPUT...
"""

import sys

import awkward as ak
import gigatoken
import numpy as np

tokenizer, eod, out, *inputs = sys.argv[1:]
source = gigatoken.ParquetFileSource if inputs[0].endswith(".parquet") else gigatoken.JsonlFileSource
documents = gigatoken.Tokenizer(tokenizer).encode_files(source(inputs))
ends = np.cumsum(ak.to_numpy(ak.num(documents)))
np.insert(ak.to_numpy(ak.flatten(documents)), ends, int(eod)).tofile(out)
