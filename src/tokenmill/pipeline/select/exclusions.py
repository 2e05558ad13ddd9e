"""What `--decontaminate` and `--dedup-against` name, and the tally of what they leave out."""

import os
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from tokenmill import storage
from tokenmill.dataset.boundaries import document_ends
from tokenmill.dataset.columns import Array
from tokenmill.dataset.fingerprint import hash_json
from tokenmill.dataset.manifest import Manifest, TokenizerInfo
from tokenmill.dataset.split import END, Hints, OpenedSplit
from tokenmill.decontamination import Benchmarks, read_benchmarks
from tokenmill.errors import UsageError
from tokenmill.formats import find_dataset, open_split
from tokenmill.options import SelectOptions
from tokenmill.packing.separators import move_separator
from tokenmill.pipeline.checkpoint import scratch_folder, spools_in, stage_folder
from tokenmill.pipeline.checksums import check_files
from tokenmill.pipeline.executor import Runner
from tokenmill.pipeline.select.dedup import SeenHashes
from tokenmill.pipeline.select.stored import StoredDocuments, read_ledger
from tokenmill.pipeline.tokenized import DropList
from tokenmill.progress import Notices
from tokenmill.values import short_names

_UNSAID = dict.fromkeys(["dtype", "eod"], "`tokenmill convert` with --source-dtype and --source-eod")


@dataclass(frozen=True)
class Framing:
    """How the new documents are made. Earlier ones are compared with them by their ids."""

    tokenizer: TokenizerInfo | None
    eod: int | None
    bos: int | None
    template_hash: str | None = None  # for conversations, where it is known


@dataclass(frozen=True)
class Exclusions:
    benchmarks: Benchmarks | None = None
    earlier: dict[str, list[OpenedSplit]] = field(default_factory=dict)  # by the dataset's name
    folders: tuple[str, ...] = ()  # of those

    @property
    def made_from(self) -> dict[str, str]:
        hashes = {f"earlier dataset {name}": _identity(splits) for name, splits in self.earlier.items()}
        return hashes | ({"benchmarks": self.benchmarks.content_hash} if self.benchmarks else {})

    def refuse_as_output(self, folder: str) -> None:
        if os.path.realpath(folder) in map(os.path.realpath, self.folders):
            raise UsageError(
                f"--dedup-against reads {storage.redact(folder)}, so that cannot be the output. "
                "Choose another folder."
            )


def _identity(splits: list[OpenedSplit]) -> str:
    stamps = [
        (file.info.size, file.info.stamp) for split in splits for file in split.files if not split.manifest
    ]
    return hash_json([[(split.fingerprint, split.eod, split.bos) for split in splits], stamps])


def open_exclusions(options: SelectOptions, framing: Framing, notices: Notices) -> Exclusions:
    paths, earlier, folders = options.dedup_against or (), {}, []
    for name, path in zip(short_names(paths), paths, strict=True):
        stored = find_dataset(path)
        manifest = stored.manifest
        if manifest:
            _check_comparable(name, manifest, framing)
        if not (manifest and manifest.tokenizer):
            notices.add(
                f"{name} does not name its tokenizer. It is taken to have this one, and this separator."
            )
        hints = Hints(
            eod=framing.eod if not manifest and stored.defaults.eod is None else None, option_names=_UNSAID
        )
        earlier[name] = [
            open_split(stored, split, hints)
            for split, files in stored.files.items()
            if files and not (manifest and manifest.splits[split].derived)
        ]
        _check_bounds(name, earlier[name], notices)
        folders.append(stored.folder)
    benchmarks = read_benchmarks(options.decontaminate, notices) if options.decontaminate else None
    return Exclusions(benchmarks, earlier, tuple(folders))


def _check_comparable(name: str, manifest: Manifest, framing: Framing) -> None:
    theirs, ours = manifest.tokenizer, framing.tokenizer
    if theirs and ours and theirs.vocabulary_hash != ours.vocabulary_hash:
        raise UsageError(
            f"--dedup-against compares ids, and {name} has the tokenizer {theirs.name}, not {ours.name}. "
            "Build its text with this one, and give that dataset."
        )
    template = manifest.tokenization.get("chat", {}).get("template_hash")
    made = template, manifest.eod, manifest.bos
    if template and framing.template_hash and made != (framing.template_hash, framing.eod, framing.bos):
        raise UsageError(
            f"--dedup-against compares ids, and the conversations of {name} have another chat template, "
            "separator or BOS. Build both in the same way."
        )


def is_in_pieces(split: OpenedSplit) -> bool:
    """Tell whether long documents were cut into pieces that now count as documents."""
    return bool(
        split.manifest and split.data.ends is not None and split.manifest.splits[split.name].cut_documents
    )


def _check_bounds(name: str, splits: list[OpenedSplit], notices: Notices) -> None:
    for split in splits:
        info = split.manifest.splits[split.name] if split.manifest else None
        if split.data.ends is None and split.eod is None:
            raise UsageError(
                f"--dedup-against needs documents, and {name} has neither their bounds nor a separator. "
                "Give a store (--format native) of its text."
            )
        if is_in_pieces(split) or (info and split.data.ends is None and info.counts.get("separators_inside")):
            notices.add(
                f"{name} holds some documents in pieces, cut by a row or at a separator in their text. "
                "--dedup-against does not find those. It would in a store (--format native)."
            )


class Excluder:
    """Knows the earlier documents, and lists the contaminated ones."""

    def __init__(self, runner: Runner, work: str, exclusions: Exclusions) -> None:
        self._exclusions, self.contaminated = exclusions, DropList()
        self._by_benchmark, self._found_earlier = Counter[str](), 0
        self._earlier = SeenHashes(scratch_folder(work)) if exclusions.earlier else None
        identities = list(map(_identity, exclusions.earlier.values()))
        for identity, splits in zip(identities, exclusions.earlier.values(), strict=True):
            check_files(runner, (file for split in splits for file in split.files))
            folder = stage_folder(work, "earlier", identity, keep=identities)
            for number, split in enumerate(splits):
                for lines in read_ledger(runner, folder, str(number), _documents(split, folder)):
                    assert self._earlier is not None
                    hashes = lines["token_hash"]
                    self._earlier.add(hashes[~self._earlier.repeats(hashes)])

    def were_earlier(self, token_hashes: Array) -> Array:
        assert self._earlier is not None
        found = self._earlier.holds(token_hashes)
        self._found_earlier += int(found.sum())
        return found

    def note_match(self, match: Array, **origin: Any) -> None:
        assert self._exclusions.benchmarks is not None
        described = self._exclusions.benchmarks.describe(match)
        self._by_benchmark[described["benchmark"]] += 1
        self.contaminated.add(**origin, **described)

    def finish(self, notices: Notices) -> dict[str, Any]:
        """Return what the manifest says of it all, under `tokenization`."""
        self._earlier = None  # its file must be closed before the work folder can be removed on NFS
        if self._exclusions.earlier and not self._found_earlier:
            notices.add(f"No document here is in {', '.join(self._exclusions.earlier)}.")
        if self._exclusions.benchmarks is None:
            return {}
        counts = self._exclusions.benchmarks.counts.items()
        return {"benchmarks": {name: own | {"documents": self._by_benchmark[name]} for name, own in counts}}


def _documents(split: OpenedSplit, folder: str) -> StoredDocuments:
    data = replace(split.data, row_len=None, row_ends=None, mask=None, origins=None)
    if split.eod is not None:
        data = move_separator(data, split.eod, first=False)
    if data.ends is None:
        assert split.separator is not None
        ends = spools_in(storage.join(folder, split.fingerprint))(END)
        for found in document_ends(replace(split.separator, comes_first=False), data.tokens):
            ends.append(found[found < len(data.tokens)])
        ends.append(np.array([len(data.tokens)]))
        data = replace(data, ends=ends.finish())
    return StoredDocuments(data, split.eod, split.bos)
