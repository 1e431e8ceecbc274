"""What a frame's entries are filed under."""

import os
import sys
from typing import Any

import torch
from torch.fx.experimental import _config as shape_config

from firesteel import _core
from firesteel._warm.fingerprints import code_digest, constant, digest, qualified
from firesteel._warm.saving import is_standard


def settings_in(config: Any) -> list[tuple[str, str]]:
    values = config.save_config_portable()
    return [(f"setting {name}", str(constant(x))) for name, x in values.items() if "_dir" not in name]


def surroundings(is_whole: bool) -> list[tuple[str, str]]:
    """All that Dynamo takes for constant without a guard."""
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    is_ddp = torch.nn.parallel.DistributedDataParallel._get_active_ddp_module() is not None
    gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
    return [
        ("Python", f"{sys.version} -O{sys.flags.optimize}"),
        ("fullgraph", str(is_whole)),
        (
            "rank",
            f"{torch.distributed.get_rank()} of {torch.distributed.get_world_size()}"
            if distributed
            else "none",
        ),
        ("use of DDP", str(is_ddp)),
        (
            "GPU",
            str(torch.cuda.is_available()) if gpu is None else f"{gpu}, {torch.cuda.get_device_name(gpu)}",
        ),
        *settings_in(torch._dynamo.config),
        *settings_in(shape_config),
    ]


def own_source_files() -> str:
    """The state of the files that the user is likely to edit."""
    files = {
        vars(module).get("__file__") for module in list(sys.modules.values()) if type(module) is type(sys)
    }
    own = sorted(x for x in files if x and "-packages" not in x and not is_standard(x) and os.path.exists(x))
    return digest([(file, os.path.getmtime(file)) for file in own])


class FrameKeys:
    def __init__(self, frame: Any, is_whole: bool) -> None:
        code = frame.f_code
        # Many models share one decorator's code, so the types of the arguments keep their entries apart.
        kinds = ", ".join(f"{name}: {qualified(type(value))}" for name, value in frame.f_locals.items())
        self.title = f"{frame.f_globals.get('__name__')}.{getattr(code, 'co_qualname', code.co_name)}"
        self.subject = f"{self.title}\ncode {code_digest(code)}\narguments {kinds}"
        self.context = surroundings(is_whole)

    def for_result(self, variant: str = "") -> _core.Key:
        return _core.Key("frame", self.subject, self.context, variant)

    def for_skip(self) -> _core.Key:
        """No guards say when Dynamo would give up on a frame again, so any edit is a reason to retry."""
        return _core.Key("skip", self.subject, [*self.context, ("source files", own_source_files())], "")
