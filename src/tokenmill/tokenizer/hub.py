"""Fetching a tokenizer's files from the Hugging Face Hub. They are data: no code is fetched or run."""

import os
from collections.abc import Sequence

import huggingface_hub
from huggingface_hub import constants, errors

from tokenmill import storage
from tokenmill.errors import TokenmillError
from tokenmill.tokenizer import bundled


def _status(error: BaseException | None) -> int | None:
    if error is None:
        return None
    return getattr(getattr(error, "response", None), "status_code", None) or _status(error.__cause__)


def _remedy(error: Exception, filename: str) -> str:
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):
        return f"it is gated. Accept its terms on its Hub page, then {log_in}."
    if isinstance(error, errors.RevisionNotFoundError):
        return "it has no such revision. Check what follows the @."
    if isinstance(error, errors.RemoteEntryNotFoundError):
        return (
            f"it has no {filename}. Write one with transformers' "
            "AutoTokenizer.from_pretrained(...).save_pretrained(FOLDER) and pass that folder."
        )
    if isinstance(error, errors.RepositoryNotFoundError) or _status(error) in (401, 403, 404):
        return f"it does not exist, or you have no access to it. Check the spelling, or {log_in}."
    if constants.HF_HUB_OFFLINE:
        return f"HF_HUB_OFFLINE is set and its {filename} is not in the cache. Unset that, or pass a folder."
    cause = storage.redact(str(error.__cause__ or error)).partition("\n")[0]
    return f"the request failed ({cause}). Check the connection, or pass a folder with its tokenizer.json."


def _download(repo: str, filename: str, revision: str | None, *, is_needed: bool) -> str | None:
    try:
        return huggingface_hub.hf_hub_download(repo, filename, revision=revision)
    except Exception as error:  # its HTTP library's errors come through as they are
        is_absent = _status(error) == 404 or constants.HF_HUB_OFFLINE
        if is_absent and not is_needed:
            return None
        raise TokenmillError(
            f"Cannot get the tokenizer {repo} from the Hugging Face Hub: "
            f"{_remedy(error, filename)} {bundled.suggest(repo)}"
        ) from None


def fetch(name: str, companions: Sequence[str]) -> str:
    """The local folder, named after its commit, with the tokenizer.json and those `companions` that exist."""
    repo, _, revision = name.partition("@")
    folder = os.path.dirname(_download(repo, "tokenizer.json", revision or None, is_needed=True) or "")
    commit = os.path.basename(folder)
    for filename in companions:
        # The cache also remembers which files a commit lacks, so a later run makes one request in all.
        if huggingface_hub.try_to_load_from_cache(repo, filename, revision=commit) is None:
            _download(repo, filename, commit, is_needed=False)
    return folder
