"""Joining paths and URLs, and hiding their secrets."""

import os
import re

PathLike = str | os.PathLike[str]

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_USER_INFO = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(://[^\s?]*)\?[^\s'\"]*=[^\s'\"]*")


def is_remote(path: str) -> bool:
    return _SCHEME.match(path) is not None and not path.startswith("file://")


def is_s3(path: str) -> bool:
    return path.startswith(("s3://", "s3a://"))


def is_web(path: str) -> bool:
    return path.startswith(("http://", "https://"))


def absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path.removeprefix("file://")))


def join(folder: str, *names: str) -> str:
    return "/".join([folder.rstrip("/"), *filter(None, names)])


def redact(text: str) -> str:
    """Take passwords and signed queries out of any URL in `text`."""
    return _QUERY.sub(r"\1", _USER_INFO.sub("", text))


def cache_root() -> str:
    """Return where tokenmill keeps what it can make or fetch again."""
    base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return absolute(os.environ.get("TOKENMILL_CACHE") or os.path.join(base, "tokenmill"))
