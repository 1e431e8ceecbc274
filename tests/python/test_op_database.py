import pytest
import torch

pytest.importorskip("expecttest")

from op_database import check_op, op_db

SLICES = 8


@pytest.mark.parametrize("part", range(SLICES))
def test_samples_match_eager(device, generates_cuda, part):
    # A CUDA kernel takes far longer to compile than to check, so it gets fewer samples.
    ops, count = (op_db[part :: SLICES * 3], 1) if generates_cuda else (op_db[part::SLICES], 3)
    results = [check_op(op, device, dtype, count) for op in ops for dtype in (torch.float32, torch.int64)]
    assert [failure for _, failures in results for failure in failures] == []
    assert sum(native for native, _ in results) > len(ops) * count / 2


@pytest.mark.parametrize("part", range(2))
def test_gradients_match_eager(part):
    results = [check_op(op, "cpu", torch.float32, 2, gradients=True) for op in op_db[part::2]]
    assert [failure for _, failures in results for failure in failures] == []
    assert sum(native for native, _ in results) > 200
