"""Run by torchrun. Each rank compares its part of a compiled model with the whole model in eager."""

import copy
import json
import os
import sys
import warnings

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import firesteel
from firesteel._stats import recording
from oracle import assert_same


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(32), nn.Linear(32, 4096), nn.Linear(4096, 32)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


def whole(tensor):
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().contiguous()


def train_beside_one_process(mesh, distribute, split_dim=None, sums=False):
    """Each rank gets its share of the input along `split_dim`, or else all of it."""
    reference = nn.Sequential(Block(), Block(), Block()).to(mesh.device_type)
    model = copy.deepcopy(reference)
    compiled = distribute(model)
    optimizers = [torch.optim.SGD(each.parameters(), 0.1, foreach=False) for each in (reference, model)]

    def share(x):
        return x if split_dim is None else x.chunk(mesh.size(), split_dim)[mesh.get_rank()].contiguous()

    for _ in range(3):
        x = torch.randn(8, 12, 32, device=mesh.device_type)
        expected, actual = reference(x), compiled(share(x))
        assert_same(whole(actual), share(expected.detach()))
        expected.square().mean().backward()
        (actual.square().mean() / (mesh.size() if sums else 1)).backward()
        assert_same(*([whole(p.grad) for p in each.parameters()] for each in (model, reference)))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def ddp(mesh):
    def distribute(model):
        return firesteel.compile(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1))

    train_beside_one_process(mesh, distribute, 0)


def fsdp(mesh):
    def distribute(model):
        for block in model:
            block.compile(backend="firesteel")
            fully_shard(block, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    train_beside_one_process(mesh, distribute, 0)


def fsdp_inside_compile(mesh):
    def distribute(model):
        for block in model:
            fully_shard(block, mesh=mesh)
        return firesteel.compile(fully_shard(model, mesh=mesh))

    train_beside_one_process(mesh, distribute, 0)


def split_blocks(model, mesh, plan):
    for block in model:
        parallelize_module(block, mesh, plan)
    return firesteel.compile(model, fullgraph=True)


def tensor_parallel(mesh):
    plan = {"up": ColwiseParallel(), "down": RowwiseParallel()}
    train_beside_one_process(mesh, lambda model: split_blocks(model, mesh, plan))


def sequence_parallel(mesh):
    plan = {
        "norm": SequenceParallel(),
        "up": ColwiseParallel(input_layouts=Shard(1)),
        "down": RowwiseParallel(output_layouts=Shard(1)),
    }
    train_beside_one_process(mesh, lambda model: split_blocks(model, mesh, plan), 1, sums=True)


def dtensors_in_and_out(mesh):
    def function(x, w):
        return x @ w, (x.redistribute(placements=[Replicate()]) if isinstance(x, DTensor) else x).tanh()

    compiled = firesteel.compile(function, fullgraph=True)
    for rows in (8, 12, 16):
        x, w = (
            torch.randn(shape, device=mesh.device_type, requires_grad=True) for shape in ((rows, 8), (8, 5))
        )
        parts = distribute_tensor(x, mesh, [Shard(1)]), distribute_tensor(w, mesh, [Shard(0)])
        actual, expected = compiled(*parts), function(x, w)
        assert actual[0].placements == (Partial(),)
        assert_same([*map(whole, actual)], [*map(whole, expected)])
        ours, theirs = (
            torch.autograd.grad(sum(y.sin().sum() for y in ys), xs)
            for ys, xs in ((actual, parts), (expected, (x, w)))
        )
        assert_same([*map(whole, ours)], [*map(whole, theirs)])


def functional_collectives(mesh):
    def function(x, pending):
        early = x * 2
        total = collectives.all_reduce(x.sin(), "sum", mesh)
        other = x.cos() @ x.T @ x
        gathered = collectives.all_gather_tensor(early, 0, mesh)
        x.add_(1)
        dist.all_reduce(early)
        return (
            other + total + pending,
            gathered,
            collectives.reduce_scatter_tensor(gathered, "sum", 0, mesh),
            early,
        )

    compiled = firesteel.compile(function, fullgraph=True)
    for _ in range(5):
        x = torch.randn(64, 64, device=mesh.device_type) / 8 + mesh.get_rank()
        with recording() as graphs:
            actual = compiled(x.clone(), collectives.all_reduce(x, "sum", mesh))
        assert_same(
            [*map(whole, actual)],
            [y + 0 for y in function(x.clone(), collectives.all_reduce(x, "sum", mesh))],
        )
        for graph in graphs:
            names = [step.name.removeprefix("_c10d_functional::") for step in graph.steps]
            starts = [name for name in names if name.startswith(("all_", "reduce_"))]
            assert starts == ["all_reduce", "all_gather_into_tensor", "all_reduce", "reduce_scatter_tensor"]
            if x.is_cpu:
                product = [step.kind for step in graph.steps].index("contraction")
                assert names.index("all_gather_into_tensor") < product < names.index("wait_tensor", 1)


CASES = (
    ddp,
    fsdp,
    fsdp_inside_compile,
    tensor_parallel,
    sequence_parallel,
    dtensors_in_and_out,
    functional_collectives,
)

if __name__ == "__main__":
    device, report, *names = sys.argv[1:]
    warnings.simplefilter("error", firesteel.UntracedGraphWarning)
    if os.environ.get("COLD_RANK") == os.environ["RANK"]:
        os.environ["FIRESTEEL_DISABLE_CACHE"] = "1"
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for case in CASES:
        if not names or case.__name__ in names:
            torch.compiler.reset()
            torch.manual_seed(0)
            before = firesteel.stats()["graphs"]
            case(mesh)
            assert firesteel.stats()["graphs"] > before, f"{case.__name__} compiled nothing"
    with open(f"{report}{dist.get_rank()}", "w") as file:
        json.dump(firesteel.stats(), file)
    dist.barrier()
    dist.destroy_process_group()
