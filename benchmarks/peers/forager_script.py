"""forager_script.py TOKENIZER_FOLDER EOD OUT_FOLDER INPUT"""

import sys

import numpy as np
from data_forager.indexers.tokenization_indexer import create_tokenize_and_index_jsonl_text_func
from transformers import AutoTokenizer

folder, eod, out, source = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(folder)
create_tokenize_and_index_jsonl_text_func(
    tokenizer_func=lambda text: tokenizer.encode(text, add_special_tokens=False),
    eos_idx=int(eod),
    input_file_paths=[source],
    output_base_path=out,
    sample_size=4096,
    token_dtype=np.uint32,
)()
