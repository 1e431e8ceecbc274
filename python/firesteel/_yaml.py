"""Reads a configuration file."""

from pathlib import Path
from typing import Any

import yaml

MAX_FILE_BYTES = 1 << 18
MAX_DEPTH = 32
MAX_ALIASES = 32  # each can double the size of a value


def check_structure(data: bytes) -> None:
    """PyYAML would recurse without limit, and would keep only the last of two equal keys."""
    open_keys: list[list[Any] | None] = []
    aliases = 0
    for event in yaml.parse(data, yaml.SafeLoader):
        line = event.start_mark.line + 1 if event.start_mark else 1
        aliases += isinstance(event, yaml.AliasEvent)
        if aliases > MAX_ALIASES:
            raise ValueError(f"line {line}: it has more than {MAX_ALIASES} aliases")
        if isinstance(event, yaml.NodeEvent) and open_keys and (seen := open_keys[-1]) is not None:
            key = getattr(event, "value", None)
            if len(seen) % 2 == 0 and key not in (None, "<<") and key in seen[::2]:
                raise ValueError(f"line {line}: the key {key!r} stands twice")
            seen.append(key)
        if isinstance(event, yaml.CollectionStartEvent):
            open_keys.append([] if isinstance(event, yaml.MappingStartEvent) else None)
        elif isinstance(event, yaml.CollectionEndEvent):
            open_keys.pop()
        if len(open_keys) > MAX_DEPTH:
            raise ValueError(f"line {line}: it is nested more than {MAX_DEPTH} deep")


def read_yaml(path: Path) -> Any:
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    try:
        if len(data) > MAX_FILE_BYTES:
            raise ValueError(f"it is longer than {MAX_FILE_BYTES} bytes")
        check_structure(data)
        if (config := yaml.safe_load(data)) is None:
            raise ValueError("it is empty")
        return config
    except (yaml.YAMLError, ValueError) as error:
        raise ValueError(f"{path} cannot be read: {error}") from error
