"""datatrove_script.py TOKENIZER_JSON EOD_TEXT OUT_FOLDER INPUT_FOLDER"""

import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.tokens import DocumentTokenizer

tokenizer, eod, out, folder = sys.argv[1:]
writer = DocumentTokenizer(out, tokenizer_name_or_path=tokenizer, eos_token=eod, shuffle_documents=False)
LocalPipelineExecutor([JsonlReader(folder, glob_pattern="*.jsonl"), writer], logging_dir=f"{out}/logs").run()
