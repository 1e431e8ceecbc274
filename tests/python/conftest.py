import os
from pathlib import Path

os.environ.setdefault("OMP_WAIT_POLICY", "passive")  # workers share the cores, and spinning would waste them

import pytest
import torch

pytest.register_assert_rewrite("oracle")
os.environ["FIRESTEEL_DISABLE_CACHE"] = "1"  # tests of the cache bring their own folder


from firesteel import _core
from firesteel._cuda import find_nvrtc
from oracle import Checked


@pytest.fixture(autouse=True)
def fresh_start():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad(), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


@pytest.fixture(scope="session")
def emulator(tmp_path_factory):
    library = str(Path(_core.__file__).with_name("libcuda_emulator.so"))
    os.environ |= {"EMULATOR_NVRTC": find_nvrtc(), "EMULATOR_FOLDER": str(tmp_path_factory.mktemp("kernels"))}
    _core.set_cuda_libraries(library, library)


@pytest.fixture(params=["cpu", "cuda" if torch.cuda.is_available() else "emulated"])
def device(request):
    """Without a GPU, the CUDA kernels are compiled by NVRTC all the same, and run on CPU tensors."""
    if request.param == "emulated":
        request.getfixturevalue("emulator")
        _core.emulate_cuda(True)
    yield "cuda" if request.param == "cuda" else "cpu"
    _core.emulate_cuda(False)


@pytest.fixture
def generates_cuda(device, request):
    return request.node.callspec.params["device"] != "cpu"


@pytest.fixture
def checked(device):
    return lambda fn, **settings: Checked(fn, device, **settings)


@pytest.fixture
def check(checked):
    return lambda fn, *args, **settings: checked(fn, **settings)(*args)


@pytest.fixture
def cache_folder(tmp_path, monkeypatch):
    monkeypatch.delenv("FIRESTEEL_DISABLE_CACHE")
    monkeypatch.setenv("FIRESTEEL_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"
