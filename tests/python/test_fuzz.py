import pytest

from fuzz import check_program


@pytest.mark.parametrize("part", range(4))
def test_random_programs_match_eager(device, generates_cuda, part):
    count = 8 if generates_cuda else 50
    failures = [check_program(seed, device) for seed in range(part * count, (part + 1) * count)]
    assert not any(failures), "\n".join(filter(None, failures))
