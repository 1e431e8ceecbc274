"""A start is timed in a new process."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator

CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "FIRESTEEL_CACHE_DIR", "CUDA_CACHE_PATH")


@contextlib.contextmanager
def empty_caches() -> Iterator[Callable[..., object]]:
    """Gives what runs a script. Its runs share caches that begin empty."""
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | dict.fromkeys(CACHE_VARIABLES, folder)
        yield lambda *words: subprocess.run([sys.executable, *map(str, words)], env=environment, check=True)
