"""Object stores and the Hub, through fsspec, with bounded retries."""

import contextlib
import io
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

from tokenmill.errors import TokenmillError, import_extra
from tokenmill.storage.paths import redact

T = TypeVar("T")

RETRY_PAUSES = (0.1, 0.4, 1.5, 4.0, 10.0)
_MULTIPART_BYTES = 32 << 20
_LASTING_STATUSES = (400, 401, 403, 404)
_commits: ContextVar[dict[tuple[str, str, str], str]] = ContextVar("commits")


def filesystem(url: str) -> tuple[Any, str]:
    """The fsspec file system of `url`, and the path within it."""
    import fsspec

    options: dict[str, Any] = {}
    if url.startswith(("s3://", "s3a://")):
        import_extra("s3fs", "s3", f"{redact(url)}: S3")
        # Other workers write beside us, so a remembered listing goes stale.
        options["use_listings_cache"] = False
    try:
        return fsspec.core.url_to_fs(url, **options)  # type: ignore[no-any-return]
    except (ImportError, ValueError) as error:
        raise TokenmillError(redact(f"{url}: {error}")) from None


def _is_lasting(error: BaseException) -> bool:
    status = getattr(getattr(error, "response", None), "status_code", None) or getattr(error, "status", None)
    return (
        isinstance(error, PermissionError | NotImplementedError)
        or status in _LASTING_STATUSES
        or "Credentials" in type(error).__name__
    )


def call(url: str, action: Callable[[Any, str], T]) -> T:
    """Run `action(file system, path)`, again after a passing fault. A missing file is `FileNotFoundError`."""
    pauses = iter(RETRY_PAUSES)
    while True:
        try:
            return action(*filesystem(url))
        except TokenmillError:
            raise
        except FileNotFoundError:
            raise FileNotFoundError(2, "No such file or folder", redact(url)) from None
        # Each backend raises its own HTTP client's errors, which share no base class.
        except Exception as error:
            pause = None if _is_lasting(error) else next(pauses, None)
            if pause is None:
                raise TokenmillError(
                    redact(f"{url}: {type(error).__name__}: {error}. ")
                    + "Check the address, the credentials and the connection, then run it again."
                ) from None
            time.sleep(pause)


@contextlib.contextmanager
def one_revision() -> Iterator[None]:
    """Within this, all URLs of one branch of a Hub repository are pinned to the same commit."""
    token = _commits.set({})
    try:
        yield
    finally:
        _commits.reset(token)


def pin(url: str) -> str:
    """Give a Hub URL its commit, so that a push to the repository cannot change a run."""
    if not url.startswith("hf://"):
        return url

    def pinned(fs: Any, path: str) -> str:
        from huggingface_hub import HfApi

        found = fs.resolve_path(path)
        commits, branch = _commits.get({}), (found.repo_type, found.repo_id, found.revision)
        if branch not in commits:
            answer = HfApi().repo_info(found.repo_id, repo_type=found.repo_type, revision=found.revision)
            commits[branch] = str(answer.sha)
        kind = "" if found.repo_type == "model" else f"{found.repo_type}s/"
        return f"hf://{kind}{found.repo_id}@{commits[branch]}/{found.path_in_repo}".rstrip("/")

    try:
        return call(url, pinned)
    except FileNotFoundError:
        raise TokenmillError(
            f"{redact(url)}: no such repository or revision. If it is private, run `hf auth login`."
        ) from None


def read_range(url: str, start: int, size: int) -> bytes:
    def fetch(fs: Any, path: str) -> bytes:
        data: bytes = fs.cat_file(path, start=start, end=start + size)
        if len(data) != size:
            raise OSError(f"got {len(data):,} of the {size:,} bytes at offset {start:,}")
        return data

    return call(url, fetch) if size else b""


def upload(local: str, url: str) -> None:
    """Objects appear whole or not at all; a large one goes up in parts."""
    options = {"chunksize": _MULTIPART_BYTES} if url.startswith("s3") else {}

    def put(fs: Any, path: str) -> None:
        if not url.startswith(("s3", "gs", "gcs", "az", "abfs")):
            fs.makedirs(path.rpartition("/")[0], exist_ok=True)
        fs.put_file(local, path, **options)

    call(url, put)


class RangeReader(io.RawIOBase):
    """A seekable file whose every read is one retried request for exactly those bytes."""

    def __init__(self, url: str, size: int) -> None:
        self._url, self._size, self._position = url, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        count = max(0, min(len(view), self._size - self._position))
        view[:count] = read_range(self._url, self._position, count)
        self._position += count
        return count

    def readall(self) -> bytes:
        return self.read(max(0, self._size - self._position)) or b""
