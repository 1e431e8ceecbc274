"""Shows on a terminal how far a long compilation is."""

import contextlib
import sys
import threading
import time
from collections.abc import Iterator

from firesteel import _core

QUIET_SECONDS = 2.0


@contextlib.contextmanager
def progress_shown(settings: _core.Settings, sizes: int) -> Iterator[None]:
    terminal = sys.stderr
    if terminal is None or not terminal.isatty():
        yield
        return
    began, done = time.perf_counter(), threading.Event()

    def show() -> None:
        if done.wait(QUIET_SECONDS):
            return
        while not done.is_set():
            counts = (
                f"{settings.kernels_compiled} kernels compiled"
                + f", {settings.sizes_done} of {sizes} sizes" * bool(sizes)
            )
            print(
                f"\rFiresteel: {counts}, {time.perf_counter() - began:.0f} s\x1b[K",
                end="",
                file=terminal,
                flush=True,
            )
            done.wait(0.25)
        print("\r\x1b[K", end="", file=terminal, flush=True)

    thread = threading.Thread(target=show, name="firesteel progress")
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
