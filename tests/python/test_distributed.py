import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

HERE = Path(__file__).parent


def torchrun(count, script, *words, **environment):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    place = ["--nnodes=1", f"--nproc-per-node={count}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *place, script, *words],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", **environment},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


@pytest.fixture
def ranks(tmp_path, cache_folder):
    """Runs cases of ranks.py, or all of them, and gives each rank's stats."""

    def run(count, *cases, device="cpu", **environment):
        torchrun(count, HERE / "ranks.py", device, tmp_path / "stats", *cases, **environment)
        return [json.loads((tmp_path / f"stats{rank}").read_text()) for rank in range(count)]

    return run


def test_four_ranks_match_one_process(ranks):
    assert [stats["fallbacks"] for stats in ranks(4)] == [{}] * 4


def test_two_ranks_and_then_one_warm_beside_one_cold(ranks):
    ranks(2)
    warm, cold = ranks(2, COLD_RANK="1")
    assert warm["kernels_compiled"] == 0 < warm["kernels_loaded"]
    assert warm["frames_restored"] > 0
    assert cold["kernels_compiled"] > 0 == cold["kernels_loaded"]


@pytest.mark.skipif(not torch.cuda.is_available(), reason="NCCL needs a GPU")
def test_nccl_with_one_rank(ranks):
    assert ranks(1, "ddp", "fsdp", "tensor_parallel", "sequence_parallel", device="cuda")[0]["graphs"] > 0


def test_the_example_learns():
    output = torchrun(2, HERE.parents[1] / "examples/tensor_parallel.py", CUDA_VISIBLE_DEVICES="")
    first, *_, last = (float(line.split()[-1]) for line in output.splitlines() if line.startswith("step"))
    assert last < first / 3
