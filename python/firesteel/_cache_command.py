"""`firesteel cache`."""

import argparse
import textwrap
import time
from collections import Counter
from typing import Any

from firesteel import _core
from firesteel._cache import parse_bytes, size_limit, store_at


def readable(size: int) -> str:
    return f"{size / 2**20:.1f} MiB" if size >= 2**20 else f"{size // 1024} KiB"


def short_name(file: _core.File) -> str:
    return "-".join(part[:8] for part in file.path.name.split("-")[:3])


def list_entries(store: _core.Store, _: argparse.Namespace) -> str:
    lines = []
    for file in store.files():
        entry = store.read_file(file.path)
        title = (
            " ".join(entry.record[0]).partition("\n")[0] if entry else "(damaged, unfinished or not trusted)"
        )
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(file.last_used))
        lines.append(f"{short_name(file)}  {used}  {readable(file.bytes):>10}  {title}\n")
    return "".join(lines)


def describe(store: _core.Store, options: argparse.Namespace) -> str:
    files = store.files()
    if options.entry is None:
        kinds = Counter(file.path.suffix[1:].partition("-")[0] for file in files)
        return (
            f"folder: {store.folder()}\nsize: {readable(sum(file.bytes for file in files))}\n"
            f"limit: {readable(size_limit())}\nentries: {len(files)}\n"
        ) + "".join(f"  {kind}: {count}\n" for kind, count in sorted(kinds.items()))
    named = [x for x in files if short_name(x).startswith(options.entry) or x.path.name == options.entry]
    records = [(file, entry.record) for file in named if (entry := store.read_file(file.path))]
    if not records:
        raise ValueError(f"{store.folder()} has no sound entry named {options.entry!r}.")
    return "".join(
        f"{file.path}\n" + textwrap.indent("".join(f"{name}: {value}\n" for name, value in record), "  ")
        for file, record in records
    )


def prune(store: _core.Store, options: argparse.Namespace) -> str:
    most = size_limit() if options.size is None else parse_bytes(options.size, "--size")
    removed = store.prune(most)
    left = sum(file.bytes for file in store.files())
    if left > most:
        raise OSError(f"{readable(left)} in {store.folder()} could not be removed.")
    return f"Removed {removed} entries from {store.folder()}.\n"


def add_cache_command(commands: Any) -> None:
    actions = commands.add_parser("cache", help="look at or empty the cache").add_subparsers(required=True)

    def add(name: str, run: Any, purpose: str) -> Any:
        action = actions.add_parser(name, help=purpose)
        action.add_argument("--dir", help="the folder, if it is not FIRESTEEL_CACHE_DIR or the default")
        action.set_defaults(run=lambda options: run(store_at(options.dir), options))
        return action

    add("list", list_entries, "print a line for each entry, the last used first")
    add("info", describe, "print totals, or what went into the key of an entry").add_argument(
        "entry", nargs="?"
    )
    add("prune", prune, "remove the least recently used").add_argument("--size", help="to keep, such as 500M")
    add("clear", prune, "remove all entries").set_defaults(size="0")
