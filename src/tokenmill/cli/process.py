"""Settings that the command may make because the process is its own. The library makes none of them."""

import atexit
import gc
import os


def tune_process() -> None:
    # Nothing here multiplies matrices, and a pool of BLAS threads takes time to start.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Imports and parsed records make many objects and hardly any cycles.
    gc.set_threshold(200_000)
    # The last collection would free a tokenizer's millions of pieces one by one.
    atexit.register(gc.freeze)
