"""Repositories on the Hugging Face Hub.

Files are read by plain downloads. fsspec would add megabytes of read-ahead to each range, and spend API
calls, whose quota is small, on every file.
"""

import contextlib
import re
from collections.abc import Iterator
from contextvars import ContextVar
from urllib.parse import unquote, urlsplit

from tokenmill.errors import TokenmillError
from tokenmill.storage import remote

_URL = re.compile(
    r"hf://(?!buckets/)(?:(?P<type>dataset|space|model)s/)?+(?P<id>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/convert/\w+|refs/pr/\d+|[^/]+))?(?:/(?P<path>.*))?"
)
_commits: ContextVar[dict[tuple[str, str, str], str]] = ContextVar("commits")


def is_pinned(url: str) -> bool:
    """Tell whether `url` names a commit on the Hub, whose content can never change."""
    found = _URL.fullmatch(url)
    return bool(found and re.fullmatch("[0-9a-f]{40}", found["revision"] or ""))


@contextlib.contextmanager
def one_revision() -> Iterator[None]:
    """Pin all URLs of one branch of a Hub repository to the same commit, within this block."""
    token = _commits.set({})
    try:
        yield
    finally:
        _commits.reset(token)


def pin(url: str) -> str:
    """Give a Hub URL its commit, so that a push to the repository cannot change a run."""
    found = _URL.fullmatch(url)
    if found is None or is_pinned(url):
        return url
    branch = (found["type"] or "model", found["id"], unquote(found["revision"] or "main"))
    commits = _commits.get({})
    if branch not in commits:
        commits[branch] = _commit_of(url, *branch)
    return f"{url[: found.end('id')]}@{commits[branch]}/{found['path'] or ''}".rstrip("/")


def _commit_of(url: str, repo_type: str, repo_id: str, revision: str) -> str:
    from huggingface_hub import HfApi, constants, errors

    if constants.HF_HUB_OFFLINE:
        raise TokenmillError(
            f"{url}: HF_HUB_OFFLINE is set, so the Hub cannot say which commit {revision} is. "
            f"Unset it, or open a cached dataset by its commit: {repo_id}@COMMIT."
        )

    def ask() -> str:
        try:
            return str(HfApi().repo_info(repo_id, repo_type=repo_type, revision=revision).sha)
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError):
            raise TokenmillError(
                f"{url}: no such repository or revision. If it is private, run `hf auth login`."
            ) from None

    return remote.request(url, ask)


def _resolver(url: str) -> str:
    from huggingface_hub import hf_hub_url

    found = _URL.fullmatch(url)
    assert found is not None
    return hf_hub_url(found["id"], found["path"], repo_type=found["type"], revision=found["revision"])


def address(url: str) -> tuple[str, dict[str, str]]:
    """Return where the Hub keeps a file. Reading it there spares the Hub's own quota of requests."""
    from huggingface_hub import get_hf_file_metadata
    from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

    location = get_hf_file_metadata(resolver := _resolver(url)).location
    return location, build_hf_headers() if urlsplit(location).netloc == urlsplit(resolver).netloc else {}


def _download(url: str, headers: dict[str, str]) -> bytes:
    from huggingface_hub import constants, get_session
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status  # type: ignore[attr-defined]

    reply = get_session().get(
        _resolver(url),
        headers=build_hf_headers() | headers,
        follow_redirects=True,
        timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT,
    )
    hf_raise_for_status(reply)
    return reply.content


def read_bytes(url: str) -> bytes:
    return remote.request(url, lambda: _download(url, {}))


def read_range(url: str, start: int, size: int) -> bytes:
    headers = {"Range": f"bytes={start}-{start + size - 1}", "Accept-Encoding": "identity"}
    return remote.request(url, lambda: remote.exactly(_download(url, headers), start, size))
