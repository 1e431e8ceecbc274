import pytest
import torch

from op_database import check_op, op_db

SLICES = 8


@pytest.mark.parametrize("part", range(SLICES))
def test_samples_match_eager(device, part):
    results = [
        check_op(op, device, dtype, 3) for op in op_db[part::SLICES] for dtype in (torch.float32, torch.int64)
    ]
    assert [failure for _, failures in results for failure in failures] == []
    assert sum(native for native, _ in results) > 100
