#!/usr/bin/env bash
# Build the layouts of the three reference datasets from the small corpus here, and read each back.
set -euo pipefail
examples=$(dirname "$0")
out=${1:-demo}

echo "== A: agent transcripts, in rows for Data Forager"
tokenmill build --splits-dir "$examples/splits" -o "$out/A" --force \
    --tokenizer qwen3 --context-length 256 --eod-token pad --format forager

echo; echo "== B: completions, questions and chats, as bare uint32 streams"
tokenmill build completions="$examples/chat/facts.jsonl" qa="$examples/chat/qa.jsonl" chat="$examples/chat/chat.jsonl" \
    -o "$out/B" --force --tokenizer cl100k_base --format raw --combined

echo; echo "== C: Parquet text, in ArrayRecord shards for Grain"
tokenmill build "$examples/web/*.parquet" -o "$out/C" --force \
    --tokenizer gemma4 --seq-len 256 --format arrayrecord --shard-tokens 8K

echo; echo "== Reading them back"
python "$examples/read_back.py" "$out"
