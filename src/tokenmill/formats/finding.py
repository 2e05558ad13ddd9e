"""From a path to a dataset's format and files."""

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from tokenmill import storage
from tokenmill.errors import TokenmillError
from tokenmill.formats import sidecar
from tokenmill.formats.table import FORMATS
from tokenmill.store.manifest import MANIFEST, Manifest, read_manifest, refuse_unfinished
from tokenmill.store.split import Hints

# How far below its manifest a data file can lie.
_DEPTH = 3


@dataclass(frozen=True)
class StoredDataset:
    folder: str
    format: str
    manifest: Manifest | None
    files: Mapping[str, Mapping[str, int]]  # by split: the size of each file by relative name, -1 if missing
    defaults: Hints = field(default_factory=Hints)  # for one shard taken out of a dataset of ours


def find_dataset(path: storage.PathLike) -> StoredDataset:
    """A folder or one data file; ours, or someone else's in a layout that we know."""
    path = storage.resolve(path)
    found = storage.info(path)
    if found is None and storage.exists(path + ".idx"):  # Megatron names a dataset by its prefix
        return find_dataset(path + ".bin")
    if found is None:
        raise TokenmillError(
            f"{storage.redact(path)} does not exist. Give a dataset's folder or one data file."
        )
    if posixpath.basename(path) == MANIFEST:
        return find_dataset(posixpath.dirname(path))
    folder = path if found.is_folder else posixpath.dirname(path)
    for root in _folders_above(folder):
        refuse_unfinished(root)
        manifest = read_manifest(root)
        within = posixpath.relpath(path, root)
        if manifest and (within == "." or any(_is_within(file.path, within) for file in manifest.files)):
            return _ours(root, manifest, within)
    return _foreign(folder, None if found.is_folder else posixpath.basename(path))


def _folders_above(folder: str) -> list[str]:
    # A bucket, or a repository on the Hub, is as far up as there is to go.
    floor = 4 if folder.startswith("hf://") else 2 if storage.is_remote(folder) else 1
    parts = folder.split("/")
    return ["/".join(parts[:count]) for count in range(len(parts), floor, -1)][:_DEPTH] or [folder]


def _is_within(name: str, within: str) -> bool:
    return within in (".", name) or name.startswith(within + "/")


def _ours(folder: str, manifest: Manifest, within: str) -> StoredDataset:
    if manifest.format not in FORMATS:
        raise TokenmillError(
            f"{storage.redact(folder)} has the unknown format {manifest.format!r}. Upgrade tokenmill."
        )
    files: dict[str, dict[str, int]] = {name: {} for name in manifest.splits}
    for entry in manifest.files:
        files[entry.split][entry.path] = entry.size
    if within != ".":
        files = {
            name: sizes for name, sizes in files.items() if any(_is_within(file, within) for file in sizes)
        }
    sizes = next(iter(files.values()))
    beside = [name for name in sizes if posixpath.dirname(name) == posixpath.dirname(within)]
    if within in sizes and sum(name.endswith(posixpath.splitext(within)[1]) for name in beside) > 1:
        return _one_shard(folder, manifest, within)
    return StoredDataset(folder, manifest.format, manifest, files)


def _one_shard(folder: str, manifest: Manifest, name: str) -> StoredDataset:
    if manifest.format == "forager" or any(split.padding for split in manifest.splits.values()):
        raise TokenmillError(
            f"{storage.redact(storage.join(folder, name))} cannot be read apart from its dataset. "
            f"Open {storage.redact(folder)} instead."
        )
    shard = _foreign(*posixpath.split(storage.join(folder, name)))
    return replace(shard, defaults=Hints(dtype=manifest.dtype, eod=manifest.eod))


def recognise(folder: str, sizes: Mapping[str, int]) -> StoredDataset | None:
    for format in FORMATS.values():
        if groups := format.recognise(folder, sizes):
            files = {split: {name: sizes.get(name, -1) for name in names} for split, names in groups.items()}
            for split, names in files.items():
                stem = posixpath.basename(split)
                bounds = (stem + sidecar.ROWS, stem + sidecar.DOCUMENTS)
                names.update(
                    {name: size for name, size in sizes.items() if posixpath.basename(name) in bounds}
                )
            return StoredDataset(folder, format.name, None, files)
    return None


def visible_files(folder: str) -> dict[str, int]:
    listing = storage.list_files(folder)
    return {name: info.size for name, info in listing.items() if not f"/{name}".count("/.")}


def _foreign(folder: str, file: str | None) -> StoredDataset:
    if file and posixpath.basename(folder) == "tokenized-samples":  # its index lies beside this folder
        index = storage.join(posixpath.dirname(folder), "index", "file_location.txt")
        if storage.exists(index) and len(storage.read_bytes(index).splitlines()) == 1:
            return _foreign(posixpath.dirname(folder), None)
    sizes = visible_files(folder) if file is None else _file_and_companions(folder, file)
    for name in sizes:
        if name.endswith(("/" + MANIFEST, "/tokenmill.incomplete")):
            inner = storage.redact(storage.join(folder, posixpath.dirname(name)))
            raise TokenmillError(f"{storage.redact(folder)} is no dataset, but holds one: open {inner}.")
    dataset = recognise(folder, sizes)
    if dataset is None:
        raise TokenmillError(
            f"{storage.redact(storage.join(folder, file or ''))} holds no token dataset that tokenmill knows "
            f"({', '.join(FORMATS)}). To make one from text, run `tokenmill build`."
        )
    return dataset


def _file_and_companions(folder: str, file: str) -> dict[str, int]:
    stem, suffix = posixpath.splitext(file)
    companions = {
        ".bin": [".idx", sidecar.ROWS, sidecar.DOCUMENTS],
        ".idx": [".bin"],
        ".tokens": [".docs", ".mask"],
        ".ds": [".ds.index", ".ds.metadata", ".ds.loss"],
    }
    found = {
        stem + end: storage.info(storage.join(folder, stem + end))
        for end in [suffix, *companions.get(suffix, [])]
    }
    return {name: info.size for name, info in found.items() if info}


def choose_split(dataset: StoredDataset, split: str | None) -> str:
    """The split that was named; else the only one; else `train`."""
    if split is None and len(dataset.files) == 1:
        return next(iter(dataset.files))
    if (split or "train") in dataset.files:
        return split or "train"
    problem = "has several splits" if split is None else f"has no split {split!r}"
    raise TokenmillError(
        f"{storage.redact(dataset.folder)} {problem}. Choose a split: {', '.join(dataset.files)}."
    )
