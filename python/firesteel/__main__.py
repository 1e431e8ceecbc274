"""The `firesteel` command."""

import argparse
import sys
from pathlib import Path

from firesteel import _core
from firesteel._cache_command import add_cache_command
from firesteel._passes import NativePass, as_pass

MAX_TEXT_BYTES = 256 << 20


def optimize(options: argparse.Namespace) -> str:
    keys = []
    for name in options.passes:
        found = NativePass(name, name) if name in _core.LOWERING_PASSES else as_pass(name)
        if not isinstance(found, NativePass):
            raise ValueError(f"{name} is a Python pass. `opt` runs built-in passes and those in libraries.")
        keys.append(found.key)
    with open(sys.stdin.fileno() if options.file == "-" else options.file, encoding="utf-8") as file:
        return _core.optimize_text(file.read(MAX_TEXT_BYTES + 1), keys)


def main() -> int:
    parser = argparse.ArgumentParser(prog="firesteel")
    commands = parser.add_subparsers(required=True)
    names = ", ".join([*_core.REWRITES, *_core.LOWERING_PASSES])
    opt = commands.add_parser("opt", help="run passes over a graph in text form, and print the result")
    opt.add_argument("file", help="or - for standard input")
    opt.add_argument("passes", nargs="*", help=f"the path of a pass library, or one of: {names}")
    opt.set_defaults(run=optimize)
    cmake = commands.add_parser("cmake-dir", help="print the folder of the CMake package for C++ passes")
    cmake.set_defaults(run=lambda _: f"{Path(_core.__file__).with_name('cmake')}\n")
    add_cache_command(commands)
    options = parser.parse_args()
    try:
        sys.stdout.write(options.run(options))
    except (OSError, ValueError, _core.CompileError) as error:
        print(f"firesteel: {error}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
