"""Runs Dynamo's compiler on a frame, and keeps what it learnt."""

from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch
from torch._dynamo import convert_frame, guards
from torch._guards import Guard, Source


@dataclass
class Traced:
    """Copies, since Dynamo empties its own as it returns."""

    builder: Any
    guards: list[Guard]
    ordered_dicts: list[Source]
    tensor_layouts: dict[Source, dict[str, list[int | None]]]
    codes: list[CodeType]
    added_globals: set[str]


def traced_by(builder: Any) -> Traced:
    output = builder.check_fn_manager.output_graph
    layouts = {
        source: {part: guards.convert_to_concrete_values(layout[part]) for part in ("size", "stride")}
        for source, layout in output.input_source_to_sizes_strides.items()
    }
    ordered = sorted(output.guard_on_key_order, key=lambda source: source.name)
    codes = list(dict.fromkeys(output.traced_code))
    return Traced(builder, list(output.guards), ordered, layouts, codes, set(output.installed_globals))


def run_dynamo(compiler: Any, frame: Any, cache_entry: Any, frame_state: Any) -> tuple[Any, Traced | None]:
    traced = None

    def keep(manager: Any, scope: Any, builder: Any) -> None:
        nonlocal traced
        traced = traced_by(builder)

    config = torch._dynamo.config
    # With `dynamic=True` each call would make a tensor of each float. Here that waits until one changes.
    fixes_floats = config.specialize_float or not (cache_entry or config.assume_static_by_default)
    with (
        convert_frame.compile_lock,
        config.patch(skip_nnmodule_hook_guards=False, specialize_float=fixes_floats),
    ):
        # Dynamo's other hooks see the guards, but not the sizes that it traced with.
        outer, guards.guard_manager_testing_hook_fn = guards.guard_manager_testing_hook_fn, keep
        try:
            result = compiler(frame, cache_entry, frame_state)
        finally:
            guards.guard_manager_testing_hook_fn = outer
    if traced is not None:
        traced.builder.scope = {**traced.builder.scope, "L": frame.f_locals, "G": frame.f_globals}
    return result, traced
