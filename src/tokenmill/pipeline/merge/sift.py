"""Leaving duplicates and contaminated documents out of merged datasets, with no new tokenizing."""

import os
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from tokenmill import tokenizer as tokenizers
from tokenmill.dataset.split import END, UNKNOWN_SOURCE
from tokenmill.dataset.spool import Spool
from tokenmill.errors import UsageError
from tokenmill.inspection.inspected import inspect_dataset
from tokenmill.inspection.vocabulary import find_vocabulary
from tokenmill.options import SelectOptions
from tokenmill.packing.select import CHUNK_DOCUMENTS, select
from tokenmill.pipeline.checkpoint import scratch_folder, spools_in, stage_folder
from tokenmill.pipeline.executor import Runner
from tokenmill.pipeline.merge.datasets import SourceDatasets
from tokenmill.pipeline.select.dedup import SeenHashes
from tokenmill.pipeline.select.exclusions import Excluder, Exclusions, Framing, is_in_pieces, open_exclusions
from tokenmill.pipeline.select.stored import StoredDocuments, read_ledger
from tokenmill.pipeline.tokenized import Counts, TokenizedDataset, TokenizedSplit
from tokenmill.progress import Notices
from tokenmill.storage import PathLike
from tokenmill.tokenizer.decoding import Decoder
from tokenmill.values import flag


@dataclass(frozen=True)
class Sifting:
    options: SelectOptions
    exclusions: Exclusions
    decoder: Decoder | None


def plan_sifting(
    sources: SourceDatasets, options: SelectOptions, tokenizer: PathLike | None, notices: Notices
) -> Sifting:
    for name in map(flag, options.given()):
        if any(split.data.ends is None and sources.eod is None for split in sources.opened):
            raise UsageError(
                f"{name} needs to know where documents end. Give --source-eod, the id of the separator."
            )
        if any(map(is_in_pieces, sources.opened)):
            raise UsageError(
                f"{name} would take the pieces of the source's long documents for documents. "
                "Convert a store (--format native) of the same text."
            )
    templates = [item.manifest.tokenization.get("chat", {}) for item in sources.datasets if item.manifest]
    template = next((chat["template_hash"] for chat in templates if chat), None)
    exclusions = open_exclusions(
        options, Framing(sources.tokenizer, sources.eod, sources.bos, template), notices
    )
    if not options.decontaminate:
        return Sifting(options, exclusions, None)
    if tokenizer is not None:
        tokens = tokenizers.token_bytes(tokenizers.load(os.fspath(tokenizer)))
    elif named := [item for item in sources.datasets if item.manifest and item.manifest.tokenizer]:
        tokens = find_vocabulary(inspect_dataset(named[0].folder)).tokens
    else:
        raise UsageError(
            "--decontaminate reads the ids as text, and these files name no tokenizer. Give --tokenizer."
        )
    return Sifting(options, exclusions, Decoder(tokens))


def sift(
    runner: Runner, work: str, merged: TokenizedDataset, sifting: Sifting, notices: Notices
) -> TokenizedDataset:
    """Drop documents in the order of a build: contaminated ones, then duplicates."""
    exclusions, options, splits = sifting.exclusions, sifting.options, {}
    excluder, benchmarks = Excluder(runner, work, exclusions), exclusions.benchmarks
    folder = stage_folder(work, "sifted", [merged.identity, benchmarks and benchmarks.content_hash])
    seen, spools = SeenHashes(scratch_folder(folder)), spools_in(folder)
    search = (sifting.decoder, benchmarks.index) if sifting.decoder and benchmarks else None
    for number, (name, split) in enumerate(merged.splits.items()):
        data, counts, first = split.data, Counts(), 0
        kept = Spool(END, scratch=scratch_folder(folder))
        documents = StoredDocuments(replace(data, mask=None, origins=None), merged.eod, merged.bos, search)
        for lines in read_ledger(runner, folder, str(number), documents):
            is_contaminated, hashes = lines["match"]["stop"] > 0, lines["token_hash"]
            is_duplicate = (
                excluder.were_earlier(hashes) if options.dedup_against else np.zeros(len(lines), bool)
            )
            is_duplicate |= options.dedup and seen.repeats(hashes)
            is_kept = ~is_contaminated & ~is_duplicate
            if options.dedup:
                seen.add(hashes[is_kept])
            for at in np.flatnonzero(is_contaminated).tolist():
                excluder.note_match(lines["match"][at], **_origin(merged, name, first + at))
            outcomes = {
                "kept": is_kept,
                "contaminated": is_contaminated,
                "duplicate": ~is_kept & ~is_contaminated,
            }
            for outcome, chosen in outcomes.items():
                counts.documents += Counter({outcome: int(chosen.sum())})
                counts.tokens += Counter({outcome: int(lines["tokens"][chosen].sum())})
            kept.append(first + np.flatnonzero(is_kept))
            first += len(lines)
        splits[name] = TokenizedSplit(select(data, kept.finish().chunks(CHUNK_DOCUMENTS), spools), counts)
    return replace(
        merged,
        splits=splits,
        identity=[merged.identity, options.dedup, exclusions.made_from],
        tokenization=merged.tokenization | excluder.finish(notices),
        drop_lists={"contaminated": excluder.contaminated},
    )


def _origin(merged: TokenizedDataset, split: str, document: int) -> dict[str, str | int]:
    origins = merged.splits[split].data.origins
    place: dict[str, str | int] = {"split": split, "document": document}
    if origins is None or (origin := origins.read(document, document + 1)[0])["source"] == UNKNOWN_SOURCE:
        return place
    return {"file": merged.inputs[origin["source"]].name, "line": int(origin["line"])} | place
