import pytest
import torch

from oracle import Checked


@pytest.fixture(autouse=True)
def fresh_start():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(params=["cpu"])
def device(request):
    return request.param


@pytest.fixture
def checked(device):
    return lambda fn, **settings: Checked(fn, device, **settings)


@pytest.fixture
def check(checked):
    return lambda fn, *args, **settings: checked(fn, **settings)(*args)
