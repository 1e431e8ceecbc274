"""Finds the cache's folder, and passes on what the store has to say."""

import contextlib
import logging
import os
import re
import warnings
from collections.abc import Iterator

import torch

from firesteel import _core
from firesteel._log import log
from firesteel._options import Options

_warned: set[str] = set()


class CacheWarning(UserWarning):
    """The cache cannot be used. Results are right all the same."""


def parse_bytes(text: str, place: str) -> int:
    match = re.fullmatch(r"\s*(\d{1,12}(?:\.\d+)?)\s*(?:([KMGT])i?)?B?\s*", text, re.IGNORECASE)
    if match is None or (size := float(match[1]) * 1024 ** " KMGT".index((match[2] or " ").upper())) >= 2**62:
        raise ValueError(f"{place} is a size, such as 500M or 10G, and not {text!r}.")
    return int(size)


def size_limit() -> int:
    return parse_bytes(os.environ.get("FIRESTEEL_CACHE_SIZE") or "2G", "FIRESTEEL_CACHE_SIZE")


def store_at(folder: str | None) -> _core.Store:
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "firesteel")
    folder = os.path.abspath(os.path.expanduser(folder or os.environ.get("FIRESTEEL_CACHE_DIR") or default))
    context = [("PyTorch build", f"{torch.__version__} {torch.version.git_version}")]
    return _core.Store(folder, size_limit(), context, log.isEnabledFor(logging.INFO))


@contextlib.contextmanager
def opened_store(options: Options) -> Iterator[_core.Store | None]:
    if not options.cache:
        yield None
        return
    store = store_at(options.cache_dir)
    yield store
    folder = str(store.folder())
    for is_warning, text in dict.fromkeys(store.take_messages()):
        log.info("%s", os.fsdecode(text))
        if is_warning and folder not in _warned:
            _warned.add(folder)
            message = f"Firesteel does without its cache in {folder}, since {os.fsdecode(text)}."
            warnings.warn(message, CacheWarning, stacklevel=1)
