import pytest

from fuzz import Program, check_program, shrunk


@pytest.mark.parametrize("part", range(4))
def test_random_programs_match_eager(device, generates_cuda, part):
    count = 8 if generates_cuda else 50
    failures = [check_program(seed, device) for seed in range(part * count, (part + 1) * count)]
    assert not any(failures), "\n".join(filter(None, failures))


def test_a_failure_shrinks_to_what_causes_it():
    steps = ("v0 + v1", "v3.flip(0)", "v4 * v2", "v1.neg_()")
    program = Program(0, ((64, 33), (64, 33), (1, 33)), "float32", steps, ("v5", "v6"))
    small = shrunk(program, lambda each: "flip" in each.source() and each.shapes[0][0] > 2)
    assert [step for step in small.steps if "." in step or " " in step] == ["v3.flip(0)"]
    assert small.shapes[0] == (4, 0)
