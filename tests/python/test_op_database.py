import pytest
import torch

pytest.importorskip("expecttest")

from op_database import check_errors, check_module, check_op, module_db, op_db

SLICES = 8


def count_of(way, results):
    assert [failure for _, failures in results for failure in failures] == []
    return sum(counts[way] for counts, _ in results)


@pytest.mark.parametrize("part", range(SLICES))
def test_samples_match_eager(device, generates_cuda, part):
    # A CUDA kernel takes far longer to compile than to check, so it gets fewer samples.
    ops, count = (op_db[part :: SLICES * 3], 1) if generates_cuda else (op_db[part::SLICES], 3)
    results = [check_op(op, device, dtype, count) for op in ops for dtype in (torch.float32, torch.int64)]
    assert count_of("native", results) > len(ops) * count / 2


@pytest.mark.parametrize("part", range(2))
def test_gradients_match_eager(part):
    assert count_of("native", [check_op(op, "cpu", torch.float32, 2, True) for op in op_db[part::2]]) > 200


def test_what_eager_refuses_raises():
    assert count_of("raised", [check_errors(op, "cpu", 8) for op in op_db]) > 500


@pytest.mark.parametrize("trains", [False, True])
def test_modules_match_eager(trains):
    assert (
        count_of("native", [check_module(info, "cpu", torch.float32, 2, trains) for info in module_db]) > 100
    )
