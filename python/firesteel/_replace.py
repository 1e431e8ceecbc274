"""A pass that is written as two ordinary PyTorch functions."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from firesteel import _core


def as_list(results: Any) -> list[Tensor]:
    flat = list(results) if isinstance(results, tuple | list) else [results]
    if not all(isinstance(x, Tensor) for x in flat):
        raise TypeError("a search function and its replacement return tensors")
    return flat


class Replace:
    """After a compilation, `near_misses` says why the closest candidates were not replaced."""

    def __init__(
        self,
        search: Callable[..., Any],
        replacement: Callable[..., Any],
        example_inputs: Sequence[Any],
        when: Callable[..., bool] | None,
        name: str,
    ) -> None:
        for example in example_inputs:
            if not isinstance(example, Tensor) and type(example) not in (int, float):
                raise TypeError(
                    f"The example inputs of {name!r} must be tensors or numbers, not {example!r}."
                )
        self.search, self.replacement, self.when, self.__name__ = search, replacement, when, name
        self.is_tensor = [isinstance(x, Tensor) for x in example_inputs]
        self.numbers = [x for x in example_inputs if not isinstance(x, Tensor)]
        self.types = [
            (x.shape, x.stride(), x.dtype, "cpu" if x.is_meta else str(x.device))
            for x in example_inputs
            if isinstance(x, Tensor)
        ]
        self.example: _core.Example | None = None
        self.near_misses: list[str] = []

    def arguments(self, tensors: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
        next_tensor, next_number = iter(tensors), iter(numbers)
        return [next(next_tensor if is_tensor else next_number) for is_tensor in self.is_tensor]

    def find(self, graph: _core.StagedGraph, applies: bool) -> Any:
        if self.example is None:
            self.example = graph.trace_example(
                self.types, lambda x: as_list(self.search(*self.arguments(x, self.numbers)))
            )
        found, self.near_misses = graph.replace(
            self.example, self.numbers, self.trace_search, self.trace_replacement, applies
        )
        return found

    def trace_search(self, tensors: list[Tensor], numbers: list[Any]) -> list[Tensor]:
        args = self.arguments(tensors, numbers)
        if self.when is not None and not self.when(*args):
            return []
        try:
            return as_list(self.search(*args))
        except (
            RuntimeError,
            IndexError,
            ValueError,
        ):  # it is not defined for such inputs, so they are no match
            return []

    def trace_replacement(self, tensors: list[Tensor], numbers: list[Any]) -> list[Tensor]:
        return as_list(self.replacement(*self.arguments(tensors, numbers)))


def replace(
    search: Callable[..., Any],
    replacement: Callable[..., Any],
    example_inputs: Sequence[torch.Tensor | int | float],
    when: Callable[..., bool] | None = None,
    name: str | None = None,
) -> Replace:
    """A pass that computes `replacement` wherever a graph computes `search`, at any size.

    A number among the example inputs stands for any number. `when` takes the arguments of a match,
    whose tensors have no data, and says whether to replace it.
    """
    return Replace(search, replacement, example_inputs, when, name or getattr(search, "__name__", "replace"))
