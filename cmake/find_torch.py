"""Prints PyTorch's version and folder as a CMake list, without the seconds that importing takes."""

import importlib.metadata
import importlib.util
import sys

spec = importlib.util.find_spec("torch")
if spec is None or not spec.submodule_search_locations:
    sys.exit("Firesteel is built against PyTorch, which is not installed. Run: pip install torch")
print(f"{importlib.metadata.version('torch')};{spec.submodule_search_locations[0]}")
