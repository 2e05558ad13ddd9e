"""One writer for each output, and no lock left behind by a dead one."""

import contextlib
import fcntl
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from typing import Any

from tokenmill import storage
from tokenmill.errors import TokenmillError

LEASE = ".tokenmill-lease"
_RENEW_SECONDS = 20
_EXPIRY_SECONDS = 120


def _busy(folder: str, detail: str = "") -> TokenmillError:
    return TokenmillError(
        f"Another tokenmill is already writing to {storage.redact(folder)}{detail}. "
        "Wait for it or stop it, or choose another output folder."
    )


@contextlib.contextmanager
def locked(folder: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if storage.is_remote(folder) or not _lock_folder(folder, stack):
            stack.enter_context(_leased(folder))
        yield


def _lock_folder(folder: str, stack: contextlib.ExitStack) -> bool:
    """The kernel frees this lock when its process dies. False where the file system has no such locks."""
    os.makedirs(folder, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    stack.callback(os.close, descriptor)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise _busy(folder) from None
    except OSError:
        return False
    stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # a forked worker would keep it through `close`
    return True


def _holder(path: str) -> dict[str, Any] | None:
    try:
        return dict(json.loads(storage.read_bytes(path)))
    except (FileNotFoundError, ValueError):
        return None


def _is_alive(holder: dict[str, Any]) -> bool:
    if holder["host"] == socket.gethostname():
        try:
            os.kill(holder["pid"], 0)
        except ProcessLookupError:
            return False
        except PermissionError:
            pass
    return bool(time.time() - holder["renewed"] < _EXPIRY_SECONDS)


@contextlib.contextmanager
def _leased(folder: str) -> Iterator[None]:
    """A file that its holder renews, and that others ignore once it is stale."""
    path, done = storage.join(folder, LEASE), threading.Event()
    identity = {"host": socket.gethostname(), "pid": os.getpid(), "run": uuid.uuid4().hex}

    def renew() -> None:
        storage.write_bytes(path, json.dumps(identity | {"renewed": time.time()}).encode())

    def keep_renewing() -> None:
        while not done.wait(_RENEW_SECONDS):
            with contextlib.suppress(TokenmillError, OSError):  # the run itself reports a lasting fault
                renew()

    if (holder := _holder(path)) and _is_alive(holder):
        raise _busy(folder, f" (from {holder['host']}; if it died, its claim lapses in {_EXPIRY_SECONDS} s)")
    renew()
    if (_holder(path) or {}).get("run") != identity["run"]:
        raise _busy(folder)
    keeper = threading.Thread(target=keep_renewing, daemon=True)
    keeper.start()
    try:
        yield
    finally:
        done.set()
        keeper.join()
        with contextlib.suppress(TokenmillError, OSError):
            storage.remove(path)
