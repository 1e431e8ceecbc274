"""Wrapper subclasses, taken apart and put together by their own `__tensor_flatten__` protocol."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from firesteel import _core

Path = tuple[str, ...]


def is_wrapper(value: Any) -> bool:
    return isinstance(value, Tensor) and is_traceable_wrapper_subclass(value)


def is_ragged(value: Any) -> bool:
    return isinstance(value, torch.SymInt) and bool(value.node.is_nested_int())


def members_of(wrapper: Any) -> tuple[dict[str, Any], Any]:
    """The attributes that it is made of, most of them tensors, and its metadata."""
    names, metadata = wrapper.__tensor_flatten__()
    return {name: getattr(wrapper, name) for name in names}, metadata


def walk(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The value, and each tensor in it, with the attributes that lead there."""
    yield path, value
    for name, member in members_of(value)[0].items() if is_wrapper(value) else ():
        if isinstance(member, Tensor):
            yield from walk(member, (*path, name))


def settled(tensor: Any) -> Any:
    """A collective's result is wrapped only until it is waited for, so that is no part of its type."""
    if type(tensor).__name__ != "AsyncCollectiveTensor":
        return tensor
    tensor.trigger_wait()
    return tensor.elem


def parts_of(tensor: Tensor) -> list[Tensor]:
    if not is_wrapper(tensor := settled(tensor)):
        return [tensor]
    return [part for x in members_of(tensor)[0].values() if isinstance(x, Tensor) for part in parts_of(x)]


def with_sizes(value: Any, replace: Callable[[torch.SymInt], Any]) -> Any:
    if isinstance(value, torch.SymInt):
        return value if is_ragged(value) else replace(value)
    if type(value) is dict:
        return {key: with_sizes(each, replace) for key, each in value.items()}
    if not isinstance(value, tuple | list):
        return value
    return getattr(value, "_make", type(value))([with_sizes(each, replace) for each in value])


class Structure:
    """All of a tensor but its parts. A plain tensor is its own only part."""

    def __init__(self, tensor: Any) -> None:
        tensor = settled(tensor)
        self.kind: Any = type(tensor) if is_wrapper(tensor) else None
        self.metadata: Any
        members, self.metadata = members_of(tensor) if self.kind else ({}, None)
        self.members = {name: Structure(x) if isinstance(x, Tensor) else x for name, x in members.items()}
        self.layout = (tensor.shape, tensor.stride()) if self.kind else None
        self.inner = [x for x in self.members.values() if isinstance(x, Structure)]
        self.part_count: int = sum(x.part_count for x in self.inner) if self.kind else 1

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Structure) and bool(
            (self.kind, self.members, self.metadata) == (other.kind, other.members, other.metadata)
        )

    def sizes(self) -> list[torch.SymInt]:
        found: list[torch.SymInt] = []

        def note(size: torch.SymInt) -> torch.SymInt:
            found.append(size)
            return size

        with_sizes((self.layout, self.metadata), note)
        return found + [size for each in self.inner for size in each.sizes()]

    def build(self, parts: Iterator[Tensor], sizes: Iterator[int] | None = None) -> Any:
        """`sizes` are the values of `self.sizes()`, which stay symbolic without them."""
        if self.layout is None:
            return next(parts)
        layout, metadata = self.layout, self.metadata
        if sizes is not None:
            layout, metadata = with_sizes((layout, metadata), lambda _: next(sizes))
        members = {
            k: x.build(parts, sizes) if isinstance(x, Structure) else x for k, x in self.members.items()
        }
        return self.kind.__tensor_unflatten__(members, metadata, *layout)

    def fitted(self, gradient: Any) -> Any:
        """The gradient in this structure, or None if its subclass has no way to that."""
        gradient, kind = settled(gradient), self.kind or Tensor
        if self.kind is None and not is_wrapper(gradient):
            return gradient
        if coerce := getattr(gradient, "__coerce_same_metadata_as_tangent__", None):
            gradient = coerce(self.metadata) if type(gradient) is kind else coerce(self.metadata, kind)
            return gradient if type(gradient) is kind else None
        return gradient if type(gradient) is kind and Structure(gradient) == self else None


PLAIN = Structure(None)


class Arguments:
    """A call's arguments, followed by the tensors in those that are wrappers."""

    def __init__(self, given: Sequence[Any]) -> None:
        self.count = len(given)
        self.values = list(given)
        self.origins: list[tuple[int, Path]] = [(position, ()) for position in range(self.count)]
        self.members: dict[int, dict[str, int]] = {}
        self.fetches: list[tuple[int, type, str, int]] = []
        """How the runtime finds each: the wrapper's position and type, the attribute, and its position."""
        positions = {id(x): k for k, x in enumerate(given)}
        for position, value in enumerate(self.values):  # which grows on the way
            for name, member in members_of(value)[0].items() if is_wrapper(value) else ():
                if not isinstance(member, Tensor):
                    continue
                place = positions.setdefault(id(member), len(self.values))
                if place == len(self.values):
                    self.values.append(member)
                    self.origins.append((self.origins[position][0], (*self.origins[position][1], name)))
                self.members.setdefault(position, {})[name] = place
                self.fetches.append((position, type(value), name, place))

    def weights(self) -> list[int]:
        """The positions of parameters, and of the tensors in them."""
        return [
            k for k, (root, _) in enumerate(self.origins) if isinstance(self.values[root], torch.nn.Parameter)
        ]


class Subclasses:
    """Serves one trace."""

    def __init__(self, arguments: Arguments) -> None:
        self.arguments = arguments
        self.stand_ins: list[tuple[Tensor, Structure, list[Tensor]]] = []
        self.tangents: list[Structure] = []

    def inputs(self, trace: _core.Trace, traced: list[Any]) -> list[Any]:
        """Wraps the trace's tensors as the real ones are wrapped."""
        values, pending = self.arguments.values, dict(self.arguments.members)

        def stand_in(position: int) -> Any:
            if places := pending.pop(position, None):
                real = values[position]
                members, metadata = members_of(real)
                members |= {name: stand_in(place) for name, place in places.items()}
                with torch.inference_mode(real.is_inference()), torch.no_grad():
                    # A jagged tensor takes its sizes from its parts.
                    sizes, strides = (
                        (real.shape, real.stride()) if real.is_nested else trace.layout_of(position)
                    )
                    wrapper = type(real).__tensor_unflatten__(
                        members, metadata, torch.Size(sizes), tuple(strides)
                    )
                    trace.set_wrapper(position, wrapper, list(places.values()))
                self.stand_ins.append((wrapper, Structure(wrapper), parts_of(wrapper)))
                traced[position] = wrapper
            if isinstance(values[position], Tensor) and traced[position] is values[position]:
                raise NotImplementedError(f"{type(values[position]).__name__} has no __tensor_flatten__")
            return traced[position]

        def ragged(size: torch.SymInt) -> torch.SymInt:
            for position in self.arguments.members:
                real, ours = values[position], stand_in(position)
                for theirs, found in zip(real.shape + real.stride(), ours.shape + ours.stride(), strict=True):
                    if is_ragged(theirs) and theirs == size:
                        return found  # type: ignore[no-any-return]
            raise NotImplementedError("it takes a ragged size without its tensor")

        given = enumerate(values[: self.arguments.count])
        return [ragged(value) if is_ragged(value) else stand_in(position) for position, value in given]

    def require_unchanged(self) -> None:
        for wrapper, structure, parts in self.stand_ins:
            # A jagged tensor gains parts, in which it notes its lengths.
            is_same = wrapper.is_nested or Structure(wrapper) == structure
            if not is_same or not {*map(id, parts)} <= {*map(id, parts_of(wrapper))}:
                raise NotImplementedError(f"it changes what a {type(wrapper).__name__} input is made of")

    @staticmethod
    def flatten(wrapper: Tensor) -> tuple[list[Tensor], list[torch.SymInt], Callable[..., Tensor]]:
        if not is_wrapper(wrapper):
            raise NotImplementedError(f"{type(wrapper).__name__} has no __tensor_flatten__")
        structure = Structure(wrapper)

        def build(parts: list[Tensor], sizes: list[int]) -> Any:
            return (
                structure.build(iter(parts), iter(sizes) if sizes else None)
                if structure.kind
                else parts[0].detach()
            )

        return parts_of(wrapper), structure.sizes(), build

    def tangent_like(self, output: Any, new_part: Callable[[Tensor], Tensor]) -> Any:
        with torch.no_grad():
            like = getattr(output, "__coerce_tangent_metadata__", lambda: output)()
            structure, parts = Structure(like), parts_of(like)
            # A jagged gradient has the ragged structure of its output, so only its values are new.
            fresh = 1 if output.is_nested else len(parts)
            self.tangents.append(Structure(parts[0]) if output.is_nested else structure)
            return structure.build(iter([*map(new_part, parts[:fresh]), *parts[fresh:]]))


def open_tangents(wrapped: list[Structure], tangents: list[Any]) -> list[Tensor | None] | None:
    """The parts of a backward's incoming gradients, or None if it was not traced for their types."""
    parts: list[Tensor | None] = []
    for structure, tangent in zip([PLAIN] * (len(tangents) - len(wrapped)) + wrapped, tangents, strict=True):
        if tangent is None:
            parts += [None] * structure.part_count
        elif (fitted := structure.fitted(tangent._values if tangent.is_nested else tangent)) is not None:
            parts += parts_of(fitted)
        else:
            return None
    return parts
