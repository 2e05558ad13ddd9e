"""`push`: uploading a dataset to the Hugging Face Hub, so that it opens whole or not at all.

A small change is one commit, which is atomic. A large one takes several: the first adds the marker of an
unfinished dataset, and the last removes it. The Hub keeps what it has been sent, so a second try resumes.
"""

import contextlib
import json
import os
import re
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import xxhash
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, RepoFile, get_token
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from tokenmill import storage
from tokenmill.errors import TokenmillError, UsageError
from tokenmill.inspection.card import REPOSITORY
from tokenmill.inspection.subject import Subject
from tokenmill.inspection.verifying import strays
from tokenmill.storage.remote import RETRY_PAUSES
from tokenmill.store.manifest import CARD, INCOMPLETE, MANIFEST, Manifest, read_manifest

# The Hub advises against larger commits, which time out.
FILES_PER_COMMIT = 64

Operation = CommitOperationAdd | CommitOperationDelete


@dataclass(frozen=True)
class Pushed:
    url: str
    repo_id: str
    kept_card: bool  # the Hub had a README that someone wrote
    strays: list[str]  # files on the Hub that look like part of the dataset, and are not


@dataclass(frozen=True)
class _Remote:
    """What the repository holds before the push."""

    sizes: dict[str, int]
    manifest: Manifest | None
    card: bytes | None
    unfinished: list[str] | None  # the files that an interrupted push may have left


def check_push(subject: Subject, path: str, repo_id: str) -> None:
    """The refusals that need not wait for the dataset to be verified."""
    try:
        validate_repo_id(repo_id)
    except HFValidationError:
        raise UsageError(
            f"{storage.redact(repo_id)!r} is no repository id. Give it as NAME/DATASET."
        ) from None
    if storage.is_remote(subject.stored.folder):
        raise UsageError(f"{subject.shown} is not on this machine. Copy it here, and push the copy.")
    if storage.resolve(path) != subject.stored.folder:
        raise UsageError("A dataset is pushed whole. Give the folder that holds it, and no other data.")
    if get_token() is None:
        raise TokenmillError("Pushing needs a token with write access. Run `hf auth login`, or set HF_TOKEN.")


def push(subject: Subject, repo_id: str, *, public: bool, say: Callable[[str], None]) -> Pushed:
    """`say` gets a line after each commit but the last. The client draws its own progress bars."""
    try:
        return _push(HfApi(), subject, repo_id, public, say)
    except TokenmillError:
        raise
    # The client raises its HTTP library's errors, its own and built-in ones, which share no base class.
    except Exception as error:
        cause = error.__cause__ if isinstance(error, RuntimeError) and error.__cause__ else error
        remedy = (
            "Check that your token may write there (`hf auth login`)."
            if _status(cause) in (401, 403)
            else "Run the same command again: it goes on from what has been uploaded."
        )
        reason = " ".join(storage.redact(str(cause)).split()).rstrip(".")
        raise TokenmillError(f"The push to {repo_id} failed: {reason}. {remedy}") from None


def _status(error: BaseException) -> int:
    return error.response.status_code if isinstance(error, HfHubHTTPError) else 0


def _push(api: HfApi, subject: Subject, repo_id: str, public: bool, say: Callable[[str], None]) -> Pushed:
    url = api.create_repo(repo_id, repo_type="dataset", private=not public, exist_ok=True)
    repo_id = url.repo_id
    was_public = not api.dataset_info(repo_id).private
    if was_public and not public:
        raise TokenmillError(f"{repo_id} exists and is public. To publish there, add --public.")
    folder, remote = subject.stored.folder, _survey(api, repo_id)
    sizes = {name: size for files in subject.stored.files.values() for name, size in files.items()}
    pending = _pending(subject.manifest, sizes, remote)
    earlier = [file.path for file in remote.manifest.files] if remote.manifest else []
    stale = sorted((remote.sizes.keys() & {*earlier, *(remote.unfinished or [])}) - sizes.keys())
    card = _card(subject, remote, repo_id)

    def upload(names: Sequence[str], others: Sequence[Operation], message: str) -> None:
        additions = [CommitOperationAdd(name, storage.join(folder, name)) for name in names]
        _commit(api, repo_id, [*additions, *others], message)

    closing: list[Operation] = [CommitOperationDelete(name, is_folder=False) for name in stale]
    closing += [] if card is None else [CommitOperationAdd(CARD, card)]
    if subject.manifest:
        closing.append(CommitOperationAdd(MANIFEST, storage.join(folder, MANIFEST)))
    elif MANIFEST in remote.sizes:
        closing.append(CommitOperationDelete(MANIFEST))
    if len(pending) > FILES_PER_COMMIT or remote.unfinished is not None:
        marker = json.dumps({"pushing": sorted({*sizes, *stale})}).encode()
        upload([], [CommitOperationAdd(INCOMPLETE, marker)], "Begin an upload")
        closing.append(CommitOperationDelete(INCOMPLETE))
    while len(pending) > FILES_PER_COMMIT:
        upload(pending[:FILES_PER_COMMIT], [], "Upload part of the dataset")
        del pending[:FILES_PER_COMMIT]
        say(f"{len(sizes) - len(pending):,} of {len(sizes):,} files are on the Hub.")
    upload(pending, closing, "Upload the dataset with tokenmill")

    arrived = _sizes(api, repo_id)
    if lost := [name for name, size in sizes.items() if arrived.get(name) != size]:
        raise TokenmillError(f"{repo_id} did not take {lost[0]}. Does its .gitignore exclude that file?")
    if public and not was_public:
        api.update_repo_settings(repo_id, repo_type="dataset", private=False)
    return Pushed(
        url.url, repo_id, kept_card=card is None and remote.card is not None, strays=strays(arrived, sizes)
    )


def _commit(api: HfApi, repo_id: str, operations: Sequence[Operation], message: str) -> None:
    """The client retries an upload, and not the commit that follows it."""
    for pause in (*RETRY_PAUSES, None):
        try:
            api.create_commit(repo_id, operations, commit_message=message, repo_type="dataset")
            return
        except HfHubHTTPError as error:
            if pause is None or _status(error) < 500 or "/commit/" not in str(error.response.url):
                raise
            time.sleep(pause)


def _sizes(api: HfApi, repo_id: str) -> dict[str, int]:
    tree = api.list_repo_tree(repo_id, recursive=True, repo_type="dataset")
    return {entry.path: entry.size for entry in tree if isinstance(entry, RepoFile)}


def _survey(api: HfApi, repo_id: str) -> _Remote:
    sizes = _sizes(api, repo_id)
    with tempfile.TemporaryDirectory() as scratch:
        contents = {
            name: storage.read_bytes(
                api.hf_hub_download(repo_id, name, repo_type="dataset", local_dir=scratch)
            )
            for name in sizes.keys() & {MANIFEST, CARD, INCOMPLETE}
        }
        manifest = None
        with contextlib.suppress(TokenmillError):  # one that cannot be read is replaced like any other
            manifest = read_manifest(scratch)
    unfinished: list[str] | None = [] if INCOMPLETE in contents else None
    with contextlib.suppress(ValueError, KeyError, TypeError):
        unfinished = [str(name) for name in json.loads(contents[INCOMPLETE])["pushing"]]
    return _Remote(sizes, manifest, contents.get(CARD), unfinished)


def _pending(manifest: Manifest | None, sizes: dict[str, int], remote: _Remote) -> list[str]:
    """The files that are not known to be there already. The client sends only those that the Hub lacks."""
    if manifest is None or remote.manifest is None or remote.unfinished is not None:
        return list(sizes)
    there = {file.path: file for file in remote.manifest.files if remote.sizes.get(file.path) == file.size}
    return [file.path for file in manifest.files if there.get(file.path) != file]


def _is_generated(card: bytes, manifest: Manifest | None) -> bool:
    return manifest is not None and manifest.card_xxh3 == xxhash.xxh3_64_hexdigest(card)


def _card(subject: Subject, remote: _Remote, repo_id: str) -> bytes | None:
    """The README to upload, with the repository's name filled in. None leaves the Hub's as it is."""
    path, placeholder, name = storage.join(subject.stored.folder, CARD), REPOSITORY.encode(), repo_id.encode()
    if not os.path.isfile(path):
        return None
    card = storage.read_bytes(path)
    if remote.card is not None and _is_generated(card, subject.manifest):
        # The whole name only: it may also be part of another, such as the source dataset's.
        unnamed = re.sub(rb"(?<![\w.-])%b(?![\w./-])" % re.escape(name), placeholder, remote.card)
        if not any(_is_generated(version, remote.manifest) for version in (remote.card, unnamed)):
            return None
    return card.replace(placeholder, name)
