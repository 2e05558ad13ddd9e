"""Requests to any server: which faults pass, how long to wait for them, and what to say of the others."""

import email.utils
import functools
import logging
import re
import time
from collections.abc import Callable
from typing import Any, TypeVar

from tokenmill.errors import TokenmillError, import_extra
from tokenmill.storage.paths import is_s3, redact

T = TypeVar("T")

RETRY_PAUSES = (0.1, 0.4, 1.5, 4.0, 10.0)
# The Hub counts requests in windows of five minutes. Where many ranks wait, one window may not serve all.
RATE_LIMIT_SECONDS = 15 * 60
_LONGEST_PAUSE = 60
_TOO_MANY_REQUESTS, _TIMEOUT = 429, 408


class AccessDenied(TokenmillError):
    """The server refuses us. Many also say that of a file that does not exist."""


def status_of(error: BaseException) -> int:
    """Return the HTTP status behind an error, or 0."""
    status = getattr(getattr(error, "response", None), "status_code", None) or getattr(error, "status", None)
    return status if isinstance(status, int) else 0


def asked_pause(error: BaseException) -> float | None:
    headers = getattr(getattr(error, "response", None), "headers", None) or {}
    if date := email.utils.parsedate_tz(headers.get("Retry-After", "")):
        return max(email.utils.mktime_tz(date) - time.time(), 0)
    stated = re.fullmatch(r"(\d+)", headers.get("Retry-After", "").strip())
    stated = stated or re.search(r"r=0\s*;\s*t=(\d+)", headers.get("RateLimit", ""))
    return float(stated[1]) if stated else None


def _is_denied(error: BaseException) -> bool:
    return (
        isinstance(error, PermissionError)
        or status_of(error) in (401, 403)
        or "Credentials" in type(error).__name__
    )


def is_passing(error: BaseException) -> bool:
    """Tell whether the same request may succeed in a moment."""
    if isinstance(error, TokenmillError | FileNotFoundError | NotImplementedError) or _is_denied(error):
        return False
    if type(error).__name__ == "OfflineModeIsEnabled":
        return False
    return status_of(error) == _TIMEOUT or status_of(error) // 100 != 4


@functools.lru_cache(maxsize=64)
def _warn_of_waiting(server: str, seconds: int, spell: int) -> None:
    """Warn once for all the threads that wait in the same spell."""
    logging.getLogger("tokenmill").warning("%s limits the rate of requests. Waiting %d s.", server, seconds)


def retrying(url: str, action: Callable[[], T], is_passing: Callable[[Exception], bool] = is_passing) -> T:
    """Run `action` again after a passing fault, and after waiting out a rate limit."""
    pauses, waited = iter(RETRY_PAUSES), 0.0
    while True:
        try:
            return action()
        # Each backend raises its own HTTP client's errors, which share no base class.
        except Exception as error:
            asked = asked_pause(error)
            if status_of(error) == _TOO_MANY_REQUESTS or (asked and is_passing(error)):
                pause = max(asked or min(waited, _LONGEST_PAUSE), 1)
                waited += pause
                if waited > RATE_LIMIT_SECONDS:
                    raise
                _warn_of_waiting(
                    "/".join(redact(url).split("/")[:3]), round(pause), int(time.time() // pause)
                )
            elif not is_passing(error) or (pause := next(pauses, -1)) < 0:
                raise
            time.sleep(pause)


def request(url: str, action: Callable[[], T]) -> T:
    """Retry as `retrying` does, but raise `FileNotFoundError` or else a `TokenmillError`."""
    try:
        return retrying(url, action)
    except TokenmillError:
        raise
    except Exception as error:
        if isinstance(error, FileNotFoundError) or status_of(error) in (404, 410):
            raise FileNotFoundError(2, "No such file or folder", redact(url)) from None
        # Some clients quote the path and its signed query without the scheme.
        cause = re.sub(r"\?\S*=\S*", "", redact(" ".join(str(error).split()))).rstrip(".")
        problem = f"{redact(url)}: {type(error).__name__}: {cause}."
        if _is_denied(error):
            raise AccessDenied(f"{problem} Access was refused: check the credentials.") from None
        raise TokenmillError(f"{problem} Check the address and the connection, then try again.") from None


def filesystem(url: str) -> tuple[Any, str]:
    """Return the fsspec file system of `url`, and the path within it."""
    import fsspec

    options: dict[str, Any] = {}
    if is_s3(url):
        import_extra("s3fs", "s3", f"{redact(url)}: S3")
        options["use_listings_cache"] = False
    try:
        fs, path = fsspec.core.url_to_fs(url, **options)
    except (ImportError, ValueError) as error:
        raise TokenmillError(redact(f"{url}: {error}")) from None
    # Other workers write beside us, so a remembered listing goes stale. Only a commit on the Hub cannot.
    if not (options or url.startswith("hf://")):
        fs.invalidate_cache()
    return fs, path


def call(url: str, action: Callable[[Any, str], T]) -> T:
    """Make a `request` of `action(file system, path)`."""
    return request(url, lambda: action(*filesystem(url)))


def exactly(data: bytes, start: int, size: int) -> bytes:
    """Return `data`, if the server sent all of the range."""
    if len(data) != size:
        raise OSError(f"got {len(data):,} of the {size:,} bytes at offset {start:,}")
    return data
