"""The reference in a child process, for the sample check.

Loading the reference holds the GIL for as long as loading the engine does. In a child it loads on another
core meanwhile. The ids are the same either way, so if the child fails, this process takes over.
"""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterator

from tokenmill.tokenizer.definition import reference, reference_ids
from tokenmill.tokenizer.types import Ids, TokenizerFile

# One child keeps up with the samples of this many threads.
_MOST_THREADS = 8


class _Child:
    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        self._process, self._lock = process, threading.Lock()

    def send(self, message: object) -> None:
        assert self._process.stdin is not None
        pickle.dump(message, self._process.stdin)
        self._process.stdin.flush()

    def ask(self, texts: list[str]) -> list[Ids]:
        assert self._process.stdout is not None
        with self._lock:
            self.send(texts)
            return list(pickle.load(self._process.stdout))

    def end(self) -> None:
        with contextlib.suppress(BrokenPipeError), self._process:
            self._process.kill()


_children: dict[tuple[int, str, str], _Child] = {}


@contextlib.contextmanager
def reference_in_child(file: TokenizerFile, special_tokens: str, threads: int) -> Iterator[None]:
    """Let `sample_ids` ask a child process within this block, if that pays for so many threads."""
    key = (os.getpid(), file.content_hash, special_tokens)
    with contextlib.ExitStack() as stack:
        if 1 < threads <= _MOST_THREADS:
            with contextlib.suppress(OSError):
                # Its own session, so that Ctrl-C reaches only us. It ends when our end of its input closes.
                process = subprocess.Popen(
                    [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,
                )
                stack.callback((child := _Child(process)).end)
                child.send((file, special_tokens))
                _children[key] = child
                stack.callback(_children.pop, key, None)
        yield


def sample_ids(file: TokenizerFile, special_tokens: str, texts: list[str]) -> list[Ids]:
    if child := _children.get((os.getpid(), file.content_hash, special_tokens)):
        with contextlib.suppress(OSError, EOFError, ValueError, pickle.UnpicklingError):
            return child.ask(texts)
    return reference_ids(file, special_tokens, texts)


def serve() -> None:
    file, special_tokens = pickle.load(sys.stdin.buffer)
    reference(file, special_tokens)
    while True:
        pickle.dump(reference_ids(file, special_tokens, pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
        sys.stdout.buffer.flush()
