"""One writer for each output, and no lock left behind by a dead one.

A lease file keeps out other machines: buckets have no locks, and NFS and Lustre may grant a `flock` that only
this machine knows of. Among this machine's processes, `flock` says at once and for certain who is alive.
"""

import contextlib
import errno
import fcntl
import json
import os
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tokenmill import storage
from tokenmill.errors import TokenmillError
from tokenmill.storage.files import TEMPORARY_SUFFIX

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
        has_flock = not storage.is_remote(folder) and _lock_folder(folder, stack)
        # Nobody can do harm in a read-only folder, where a finished dataset may still be looked at.
        if storage.is_remote(folder) or os.access(folder, os.W_OK):
            stack.enter_context(_leased(folder, has_flock))
        yield


def _lock_folder(folder: str, stack: contextlib.ExitStack) -> bool:
    """Try to lock a folder.

    The kernel frees this lock when its process dies. False where the file system has no such locks.
    """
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


def _kernel() -> str:
    """Return what processes that see each other's `flock` have in common.

    Containers differ in their host names.
    """
    with contextlib.suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return socket.gethostname()


def _holder(path: str) -> dict[str, Any] | None:
    try:
        holder = dict(json.loads(storage.read_bytes(path)))
    except (FileNotFoundError, ValueError, TypeError):
        return None
    return holder if holder.keys() >= {"host", "pid", "run", "renewed"} else None


def _is_alive(holder: dict[str, Any], has_flock: bool) -> bool:
    if has_flock and holder.get("flock") == _kernel():
        return False
    if holder["host"] == socket.gethostname():
        try:
            os.kill(holder["pid"], 0)
        except ProcessLookupError:
            return False
        except PermissionError:
            pass
    return bool(time.time() - holder["renewed"] < _EXPIRY_SECONDS)


def _create(path: str, data: bytes) -> bool:
    """Write a file unless it exists. A hard link does that in one step, on NFS too."""
    if storage.is_remote(path):
        return False
    scratch = Path(f"{path}.{uuid.uuid4().hex}{TEMPORARY_SUFFIX}")
    try:
        scratch.write_bytes(data)
        os.link(scratch, path)
    except OSError as error:
        if error.errno == errno.ENOSPC:
            raise
        return False
    finally:
        scratch.unlink(missing_ok=True)
    return True


@contextlib.contextmanager
def _leased(folder: str, has_flock: bool) -> Iterator[None]:
    """Hold a lease: a file that its holder renews, and that others ignore once it is stale."""
    path, done, run = storage.join(folder, LEASE), threading.Event(), uuid.uuid4().hex
    identity = {
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "run": run,
        "flock": has_flock and _kernel(),
    }

    def lease() -> bytes:
        return json.dumps(identity | {"renewed": time.time()}).encode()

    def is_ours() -> bool:
        return (_holder(path) or identity)["run"] == run

    def keep_renewing() -> None:
        while not done.wait(_RENEW_SECONDS):
            with contextlib.suppress(TokenmillError, OSError):  # the run itself reports a lasting fault
                if is_ours():
                    storage.write_bytes(path, lease(), durable=False)

    if not _create(path, lease()):
        if (holder := _holder(path)) and _is_alive(holder, has_flock):
            raise _busy(
                folder, f" (from {holder['host']}; if it died, its claim lapses in {_EXPIRY_SECONDS} s)"
            )
        storage.write_bytes(path, lease(), durable=False)
        if not is_ours():
            raise _busy(folder)
    keeper = threading.Thread(target=keep_renewing, daemon=True)
    keeper.start()
    try:
        yield
    finally:
        done.set()
        keeper.join()
        with contextlib.suppress(TokenmillError, OSError):
            if is_ours():
                storage.remove(path)
