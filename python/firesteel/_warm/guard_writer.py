"""Turns Dynamo's guards into steps. Each holds only where Dynamo's would, or the frame is not saved."""

import inspect
import operator
import re
import sys
import types
from collections.abc import Callable
from typing import Any, cast

import torch
from torch._dynamo import guards as dynamo_guards
from torch._dynamo import source as sources
from torch._guards import ChainedSource, Guard, Source
from torch.utils._pytree import SUPPORTED_NODES

from firesteel import _core
from firesteel._warm import guard_steps as steps
from firesteel._warm.dynamo_run import Traced
from firesteel._warm.fingerprints import Fingerprints, is_sentinel
from firesteel._warm.flattening import ABSENT, deciding_attributes
from firesteel._warm.guard_steps import FIRST_STEP, GLOBALS, LOCALS, Op, Step
from firesteel._warm.pickling import NotPortable

FIXED_ATTRIBUTES = {
    "ClosureSource": "__closure__",
    "CodeSource": "__code__",
    "TypeDictSource": "__dict__",
    "TypeMROSource": "__mro__",
}
IDENTITIES = {"BUILTIN_MATCH", "CLASS_MATCH", "CLOSURE_MATCH", "FUNCTION_MATCH", "ID_MATCH", "MODULE_MATCH"}
# Dynamo's GlobalStateGuard and `thread_state` cover these. Annotations and hooks are for AOTAutograd.
OF_THE_THREAD = {
    "AUTOGRAD_SAVED_TENSORS_HOOKS",
    "DEFAULT_DEVICE",
    "DETERMINISTIC_ALGORITHMS",
    "DUAL_LEVEL",
    "FSDP_TRAINING_STATE",
    "FUNCTORCH_STACK_MATCH",
    "FX_ANNOTATION",
    "GLOBAL_STATE",
    "GRAD_MODE",
    "TORCH_FUNCTION_STATE",
}
PROBES: dict[str, Callable[[Any], Any]] = {
    "DISPATCH_KEY_SET_MATCH": repr,
    "MAPPING_KEYS_CHECK": steps.ordered_keys,
    "NOT_NONE_MATCH": steps.is_not_none,
    "ORDERED_DICT_KEYS_MATCH": steps.ordered_keys,
    "ORDERED_DICT_ORDER_MATCH": steps.ordered_keys,
    "TUPLE_ITERATOR_LEN": dynamo_guards.tuple_iterator_len,
    "WEAKREF_ALIVE": steps.is_not_none,
}
IN_TENSOR_TEST = ("device", "dtype", "requires_grad")
PATH = re.compile(r"\bL\['\w+'\](?:\.\w+|\[[\w']+\])*")
FLOAT_AS_TENSOR = re.compile(r"___as_tensor\(([^()]*)\)\.item\(\)")


class GuardWriter:
    """`add_global` gives whether a global is one that Dynamo added."""

    def __init__(self, traced: Traced, prints: Fingerprints, add_global: Callable[[str], bool]) -> None:
        self.traced, self.prints, self.add_global = traced, prints, add_global
        self.steps: list[Step] = []
        self.known: dict[Any, int] = {}
        self.places: dict[str, int] = {}
        self.identities: dict[int, tuple[Any, tuple[int, str]]] = {}
        self.sentinels: dict[int, int] = {}
        self.class_places: dict[type, int] = {}
        self.flattened: dict[int, bool] = {}

    def write(self) -> list[Step]:
        if torch._C._functorch.peek_interpreter_stack() is not None:
            raise NotPortable("it runs under a torch.func transform")
        self.probe(LOCALS, steps.thread_state, None)
        if torch._C._len_torch_function_stack():
            self.probe(LOCALS, steps.function_mode_types, None)
        guards = [guard for guard in self.traced.guards if guard.create_fn_name() not in OF_THE_THREAD]
        # In this order an object's type is tested before what it holds, and while it is in the cache.
        for guard in sorted(guards, key=lambda x: (not x.name, x.name, x.create_fn_name() != "TYPE_MATCH")):
            self.add_guard(guard)
        for source in self.traced.ordered_dicts:
            self.add_keys(source, is_ordered=True)
        for name in self.traced.builder.no_tensor_aliasing_names:
            if name in self.places:
                self.add(Op.DISTINCT, self.places[name])
        return self.steps

    def add(self, op: Op, place: int, operand: Any = None, number: int = 0) -> int:
        key = op, place, number, operand if op != Op.EQUALS and operand.__hash__ else None
        if key not in self.known:
            self.known[key] = FIRST_STEP + len(self.steps)
            self.steps.append((int(op), place, int(number), operand))
        return self.known[key]

    def value_of(self, source: Source) -> Any:
        return self.traced.builder.get(source)

    def place_of(self, source: Any) -> int:
        if source.name not in self.places:
            self.places[source.name] = self.add_source(source)
        return self.places[source.name]

    def add_source(self, source: Any) -> int:
        kind = type(source).__name__
        if kind == "LocalSource":
            return self.add(Op.ITEM, LOCALS, source.local_name)
        if kind == "GlobalSource":
            return self.add(
                Op.CONSTANT if self.add_global(source.global_name) else Op.ITEM, GLOBALS, source.global_name
            )
        if not isinstance(source, ChainedSource):
            return self.add_expression(source.name)
        base, index, member = source.base, getattr(source, "index", None), getattr(source, "member", None)
        if source.name == base.name:
            return self.place_of(base)
        if isinstance(source, sources.AttrSource | sources.GradSource) or kind in FIXED_ATTRIBUTES:
            return self.add(Op.ATTRIBUTE, self.place_of(base), FIXED_ATTRIBUTES.get(kind) or member)
        if isinstance(source, sources.DefaultsSource):
            return self.add(
                Op.ITEM, self.add(Op.ATTRIBUTE, self.place_of(base), source.field), source.idx_key
            )
        if kind == "SubclassAttrListSource":
            return self.add(Op.ITEM, self.add(Op.CALL, self.place_of(base), steps.flattened), 0)
        if kind == "TypeSource":
            return self.add(Op.TYPE, self.place_of(base))
        if kind == "ConstDictKeySource" and self.value_of(base) is not SUPPORTED_NODES:
            return self.add(Op.KEY_AT, self.place_of(base), number=cast(int, index))
        if kind in ("DictGetItemSource", "DictSubclassGetItemSource") and isinstance(index, Source):
            return self.add(Op.ITEM_AT, self.place_of(base), number=self.place_of(index))
        if kind in ("DictGetItemSource", "DictSubclassGetItemSource") or (
            kind == "GetItemSource" and type(index) is int
        ):
            return self.add(Op.ITEM, self.place_of(base), index)
        self.place_of(base)
        return self.add_expression(source.name)

    def add_expression(self, text: str) -> int:
        for name in re.findall(r"\bG\['(\w+)'\]", text):
            self.add_global(name)
        # Walking a long path in Python is slow, so a step that has the object at hand takes its place.
        paths = PATH.findall(text)
        start = paths[0] if paths and len(paths) == text.count("L[") else ""
        for end in range(len(start), 0, -1):
            known = start[:end]
            if known in self.places and all(
                f"{path}.".startswith((f"{known}.", f"{known}[")) for path in paths
            ):
                return self.add(Op.CALL, self.places[known], text.replace(known, "L"))
        return self.add(Op.CALL, LOCALS, text)

    def add_identity(self, op: Op, place: int, value: Any) -> None:
        if id(value) not in self.identities:
            self.identities[id(value)] = value, (len(self.identities), self.prints.of(value))
        self.add(op, place, self.identities[id(value)][1])

    def probe(self, place: int, function: Callable[[Any], Any], value: Any) -> None:
        self.add(Op.EQUALS, self.add(Op.CALL, place, function), function(value))

    def add_named(self, named: steps.Named) -> None:
        value, names = named(None), named.path.split(".")
        if inspect.isfunction(value) and operator.attrgetter(named.path)(sys.modules[named.module]) is value:
            place = self.add(Op.ITEM, self.add(Op.CALL, LOCALS, steps.loaded_modules), named.module)
            for name in names:
                place = self.add(Op.ATTRIBUTE, place, name)
        else:
            place = self.add(Op.CALL, LOCALS, named)
        self.add_value(place, value, by_identity=True)

    def add_keys(self, source: Source, is_ordered: bool) -> None:
        mapping = self.value_of(source)
        # Which types are registered there depends on what has been imported. Each class's fingerprint says.
        if mapping is SUPPORTED_NODES or not isinstance(mapping, dict):
            return
        place, keys = self.place_of(source), tuple(dict.keys(mapping))
        self.add(Op.LENGTH, place, number=len(keys))
        if not all(type(key) in (str, int) for key in keys):
            for number, key in enumerate(keys):
                self.add_value(self.add(Op.KEY_AT, place, number=number), key, dynamo_guards.key_is_id(key))
        elif is_ordered:
            self.add(Op.KEYS, place, keys)
        else:
            for key in keys:
                self.add(Op.CONTAINS, place, key, True)

    def add_value(self, place: int, value: Any, by_identity: bool) -> None:
        if not by_identity and not isinstance(value, type | types.CodeType):
            self.add(Op.EQUALS, place, value)
            return
        self.add_identity(Op.CODE_IS if type(value) is types.FunctionType else Op.IS, place, value)
        if type(value) is not type and is_sentinel(value):
            first = self.sentinels.setdefault(id(value), place)
            self.add(Op.DISTINCT, place) if first == place else self.add(Op.SAME_AS, place, number=first)

    def add_tensor(self, source: Source, tensor: torch.Tensor) -> None:
        if dynamo_guards.match_on_id_for_tensor(Guard(source, dynamo_guards.GuardBuilder.TENSOR_MATCH)):
            raise NotPortable("it depends on which tensor object it has")
        place, layout = self.place_of(source), self.traced.tensor_layouts[source]
        sizes, strides = (tuple(-1 if x is None else x for x in layout[part]) for part in ("size", "stride"))
        keys = _core.TensorFacts.keys_of(tensor)
        index = -1 if tensor.device.index is None else tensor.device.index
        self.add_identity(Op.TYPE_IS, place, type(tensor))
        self.add(Op.TENSOR, place, (tensor.dtype, keys, index, tensor.requires_grad, sizes, strides))
        if not isinstance(tensor, torch.nn.Parameter) and not re.search(
            r"\._(buffers|parameters)\[", source.name
        ):
            marks = [f"_dynamo_{name}" for name in steps.MARKINGS]
            self.probe(
                place,
                steps.HasNoNewMarkings(tuple((x, frozenset(getattr(tensor, x, ()))) for x in marks)),
                tensor,
            )

    def class_place(self, place: int, value: Any) -> int:
        """One step serves all instances of a class."""
        self.add_identity(Op.TYPE_IS, place, type(value))
        if type(value) not in self.class_places:
            self.class_places[type(value)] = self.add(Op.TYPE, place)
        return self.class_places[type(value)]

    def add_presence(self, place: int, value: Any, name: str) -> None:
        kind: Any = type(value)
        is_module = getattr(kind, "__getattr__", None) is torch.nn.Module.__getattr__
        if (
            hasattr(value, name)
            or not is_module
            or kind.__getattribute__ is not object.__getattribute__
            or hasattr(kind, name)
        ):
            self.add(Op.HAS_ATTRIBUTE, place, name, hasattr(value, name))
            return
        # A module says no by raising in Python, which takes a hundred times as long as these.
        self.add(Op.HAS_ATTRIBUTE, self.class_place(place, value), name, False)
        self.add(Op.CONTAINS, self.add(Op.INSTANCE_DICT, place), name, False)
        for members in ("_parameters", "_buffers", "_modules"):
            self.add(Op.CONTAINS, self.add(Op.ATTRIBUTE, place, members), name, False)

    def add_flattening(self, source: Source) -> bool:
        """Gives whether the steps that it adds fix all that `__tensor_flatten__` returns."""
        place, tensor = self.place_of(source), self.value_of(source)
        if place in self.flattened:
            return self.flattened[place]
        read = deciding_attributes(tensor)
        self.flattened[place] = read is not None
        for name, value in (
            {"__tensor_flatten__": type(tensor).__tensor_flatten__} | read if read is not None else {}
        ).items():
            if name in IN_TENSOR_TEST and getattr(type(tensor), name) is getattr(torch.Tensor, name):
                continue
            owner = place
            if name not in vars(tensor) and getattr(type(tensor), name, ABSENT) is value is not ABSENT:
                self.add(Op.CONTAINS, self.add(Op.INSTANCE_DICT, place), name, False)
                owner = self.class_place(place, tensor)
            if value is ABSENT:
                self.add(Op.HAS_ATTRIBUTE, place, name, False)
            elif isinstance(value, torch.Tensor):
                self.add_identity(Op.TYPE_IS, self.add(Op.ATTRIBUTE, owner, name), type(value))
            else:
                self.add_value(
                    self.add(Op.ATTRIBUTE, owner, name), value, isinstance(value, types.FunctionType)
                )
        return self.flattened[place]

    def add_guard(self, guard: Guard) -> None:
        kind, source = guard.create_fn_name(), guard.originating_source
        given = getattr(guard.create_fn, "keywords", {})
        if kind == "SHAPE_ENV":
            for condition in dict.fromkeys(guard.code_list or ()):
                text = FLOAT_AS_TENSOR.sub(r"(\1)", condition)
                self.add(Op.EQUALS, self.add_expression(f"bool({text})"), True)
            return
        if type(source) is sources.FloatTensorSource:  # making the tensor would take microseconds
            self.add_identity(Op.TYPE_IS, self.place_of(source.base), type(self.value_of(source.base)))
            return
        if kind == "TENSOR_SUBCLASS_METADATA_MATCH" and self.add_flattening(source):
            return
        if type(source).__name__ == "SubclassAttrListSource" and self.add_flattening(cast(Any, source).base):
            return
        if kind == "HASATTR" and not given:  # older versions put this guard on the attribute itself
            attribute: Any = source.base if isinstance(source, sources.NNModuleSource) else source
            source, given = attribute.base, {"attr": getattr(attribute, "member", "__code__")}
        place, value = self.place_of(source), self.value_of(source)
        is_bare = type(value) is object  # Dynamo compares these by identity, and guards only their type
        if getattr(getattr(source, "base", None), "global_name", "").startswith("__builtins_dict__"):
            name = getattr(source, "index", None)
            self.add(Op.CONTAINS, GLOBALS, name, name in self.traced.builder.scope["G"])
        if (
            is_bare
            or kind in IDENTITIES
            or kind in ("BOOL_MATCH", "CONSTANT_MATCH", "EQUALS_MATCH", "NONE_MATCH")
        ):
            self.add_value(place, value, is_bare or kind in IDENTITIES)
        elif kind == "TYPE_MATCH":
            self.add_identity(Op.TYPE_IS, place, type(value))
        elif kind in ("SEQUENCE_LENGTH", "EMPTY_NN_MODULE_HOOKS_DICT"):
            if not isinstance(value, dict):
                self.add_identity(Op.TYPE_IS, place, type(value))
            if value is not SUPPORTED_NODES:
                self.add(
                    Op.LENGTH, place, number=dict.__len__(value) if isinstance(value, dict) else len(value)
                )
        elif kind in ("DICT_KEYS_MATCH", "DICT_VERSION") and (
            kind != "DICT_VERSION" or value is SUPPORTED_NODES
        ):
            self.add_keys(source, is_ordered=False)
        elif kind in ("DICT_CONTAINS", "DICT_NOT_CONTAINS", "SET_CONTAINS", "SET_NOT_CONTAINS"):
            key = given["key"]
            self.add(
                Op.CONTAINS,
                place,
                key,
                dict.__contains__(value, key) if isinstance(value, dict) else key in value,
            )
        elif kind == "NOT_PRESENT_IN_GENERIC_DICT":
            self.add(Op.CONTAINS, self.add(Op.INSTANCE_DICT, place), given["attr"], False)
        elif kind == "HASATTR":
            self.add_presence(place, value, given["attr"])
        elif kind == "DUPLICATE_INPUT":
            if not sources.is_from_skip_guard_source(given["source_b"]):
                self.add(Op.SAME_AS, place, number=self.place_of(given["source_b"]))
        elif kind == "TENSOR_MATCH":
            self.add_tensor(source, value)
        elif kind == "TENSOR_SUBCLASS_METADATA_MATCH":
            metadata = self.add(Op.ITEM, self.add(Op.CALL, place, steps.flattened), 1)
            self.add(Op.EQUALS, metadata, steps.flattened(value)[1])
        elif kind in PROBES:
            self.add_identity(Op.TYPE_IS, place, type(value))
            self.probe(place, PROBES[kind], value)
        else:
            raise NotPortable(f"Dynamo guards {guard.name} by {kind}")
