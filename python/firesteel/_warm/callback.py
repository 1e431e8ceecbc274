"""Stands between the frame hook and Dynamo's compiler."""

import functools
import pickle
import sys
from typing import Any

import torch
from torch._dynamo import convert_frame, trace_rules
from torch._dynamo.types import ConvertFrameReturn, FrameAction
from torch.utils._python_dispatch import _get_current_dispatch_mode

from firesteel import _core, _stats
from firesteel._cache import opened_store
from firesteel._log import log
from firesteel._options import Options, parse_options
from firesteel._passes import FxPass
from firesteel._warm.dynamo_run import run_dynamo
from firesteel._warm.fingerprints import digest
from firesteel._warm.keys import FrameKeys
from firesteel._warm.pickling import NotPortable
from firesteel._warm.restoring import Mismatch, restore, shared
from firesteel._warm.saving import FrameSaver, Resumption

MOST_CANDIDATES = 32


class WarmStart:
    """`backend` is what Dynamo calls with each graph."""

    def __init__(self, backend: Any, is_whole: bool) -> None:
        self._torchdynamo_orig_backend = backend  # by which the frame hook tells backends apart
        self.backend, self.is_whole = backend, is_whole

    @functools.cached_property
    def compiler(self) -> Any:
        """Dynamo's own callback. Making it imports more than all the rest of a warm start takes."""
        context: Any = torch._dynamo.optimize(self.backend, nopython=self.is_whole)
        return context.callback

    def __call__(self, frame: Any, cache_entry: Any, frame_state: dict[str, Any]) -> Any:
        # Dynamo finds `disable(recursive=False)` by looking at its own caller, which is now this function.
        if sys._getframe(1).f_code.co_name == "nonrecursive_disable_wrapper":
            return ConvertFrameReturn(apply_to_code=False)
        if torch._dynamo.config.disable or _get_current_dispatch_mode():
            return run_dynamo(self.compiler, frame, cache_entry, frame_state)[0]
        convert_frame.input_codes.add(frame.f_code)  # so that `torch.compiler.reset` finds it
        if trace_rules.check(frame.f_code) or not convert_frame.has_tensor_in_frame(frame):
            return ConvertFrameReturn()
        options = parse_options(self.backend.kwargs.get("mode"), self.backend.kwargs.get("options", {}))
        keys = FrameKeys(frame, self.is_whole)
        if reason := needs_dynamo(options):
            log.info("Dynamo runs on %s, since %s", keys.title, reason)
            return run_dynamo(self.compiler, frame, cache_entry, frame_state)[0]
        with convert_frame.compile_lock, opened_store(options) as store:
            if store and (found := self.look_up(store, keys, frame, frame_state)):
                return found
            return self.compile(store, keys, frame, cache_entry, frame_state)

    def look_up(self, store: _core.Store, keys: FrameKeys, frame: Any, frame_state: dict[str, Any]) -> Any:
        candidates = store.variants(keys.for_result())[:MOST_CANDIDATES]
        for file in candidates:
            if (entry := store.read_file(file.path)) is None:
                continue
            try:
                result = restore(pickle.loads(entry.payload), frame, frame_state, self.backend)
            except (Mismatch, NotPortable, ImportError, AttributeError) as reason:
                log.info("miss for the frame %s: %s", keys.title, reason)
                continue
            store.mark_used(file.path)
            _stats.record_restored_frame()
            log.info("restored the frame %s", keys.title)
            return result
        if not candidates and not self.is_whole and store.variants(keys.for_skip()):
            log.info("the frame %s runs uncompiled, as Dynamo decided before", keys.title)
            return ConvertFrameReturn()
        return None

    def compile(
        self,
        store: _core.Store | None,
        keys: FrameKeys,
        frame: Any,
        cache_entry: Any,
        frame_state: dict[str, Any],
    ) -> Any:
        result, traced = run_dynamo(self.compiler, frame, cache_entry, frame_state)
        if result.guarded_code is None:
            strategy = result.frame_exec_strategy
            is_plain_skip = (strategy.cur_action, strategy.recursive_action) == (
                FrameAction.SKIP,
                FrameAction.DEFAULT,
            )
            if store and is_plain_skip and result.apply_to_code and not cache_entry:
                store.write(keys.for_skip(), b"")
            return result
        try:
            if traced is None or not traced.guards:
                raise NotPortable("Dynamo did not check its guards")
            saver = FrameSaver(frame, traced)
            payload = saver.save(result.guarded_code.code)
            for each in saver.own.values():
                if isinstance(each, Resumption):
                    shared(each.code)
            # This process runs what a later one would, which also shows that it loads.
            saved = pickle.loads(payload)
            result = restore(saved, frame, frame_state, self.backend, result.guarded_code.compile_id)
        except Exception as reason:  # pickling and probing run the user's code, which may raise anything
            log.info("Dynamo will run on %s in each process, since %s", keys.title, reason)
            return result
        if store:
            store.write(keys.for_result(digest((saved.guards.steps, saved.global_state))), payload)
        return result


def needs_dynamo(options: Options) -> str | None:
    if any(isinstance(each, FxPass) for each in options.passes.get("pre_grad", ())):
        return "a pre_grad pass needs its example values"
    return None
