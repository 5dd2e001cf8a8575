"""Four gloo ranks that train in each kind of parallelism: first unrecorded, and then recorded.

Each kind is a run of its own, with one slow rank. Every rank prints its results.
"""

import contextlib
import functools
import gc
import hashlib
import json
import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import parallel
from torch.utils.data import DataLoader

import stepring
from support import odd_calls

STEPS, MICROBATCHES, WIDTH = 16, 4, 8
SLOW_RANK, DELAY_S = 2, 0.08
RANK = int(os.environ.get("RANK", "0"))


class Slow(nn.Module):
    """The slow rank sleeps in its backward pass."""

    seconds = 0.0

    def forward(self, x):
        if x.requires_grad:
            x.register_hook(lambda _: time.sleep(self.seconds * (RANK == SLOW_RANK)))
        return x


def block(*more):
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH), *more)


def batches(seed=RANK):
    rows = torch.randn(STEPS * 8, WIDTH, generator=torch.Generator().manual_seed(seed))
    return DataLoader(rows, 8)


def train(model, loader):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in loader:
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(loss.detach())
    return model


def split(layers, mesh):
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    return parallel.parallelize_module(layers, mesh, plan)


def ddp(start):
    start()
    return train(
        nn.parallel.DistributedDataParallel(block(nn.BatchNorm1d(WIDTH), Slow())), batches()
    )


def by_hand(start):
    """It starts late and makes its own spans. Every other pass is not reduced."""
    model = nn.parallel.DistributedDataParallel(block(Slow()))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    recorder = start(auto_instrument=False)
    span = recorder.span if recorder else lambda _: contextlib.nullcontext()
    for batch in batches():
        with span("BATCH"):
            for context in (model.no_sync, contextlib.nullcontext):
                with context():
                    loss = model(batch).square().mean()
                    with span("BACKWARD"):
                        loss.backward()
            optimizer.step()
        dist.barrier()
    return model


def fsdp(start):
    start()
    model, mesh = nn.Sequential(block(), block(), Slow()), init_device_mesh("cpu", (4,))
    for each in (model[0], model[1], model):
        fully_shard(each, mesh=mesh)
    return train(model, batches())


def tensor(start):
    mesh = init_device_mesh("cpu", (4,), mesh_dim_names=("tp",))
    start()
    return train(nn.Sequential(split(block(), mesh), split(block(), mesh), Slow()), batches(0))


def mesh(start):
    start()
    both = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tp"))
    model = nn.Sequential(split(block(), both["tp"]), split(block(), both["tp"]), Slow())
    return train(fully_shard(model, mesh=both["data"]), batches(RANK // 2))


def pipeline(start):
    """Two replicas of two stages, in groups that are described as Megatron's are."""
    start()
    stages, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])
    replicas, _ = dist.new_subgroups(2, group_desc="DATA_PARALLEL_GROUP")
    model, first = block(Slow()), RANK < 2
    model[-1].seconds = Slow.seconds / MICROBATCHES
    stage = pipelining.PipelineStage(model, RANK // 2, 2, torch.device("cpu"), group=stages)
    schedule = pipelining.Schedule1F1B(stage, MICROBATCHES, lambda y, _: y.square().mean())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in batches() if first else range(STEPS):
        schedule.step(batch) if first else schedule.step(target=torch.zeros(8))
        for work in [
            dist.all_reduce(p.grad, group=replicas, async_op=True) for p in model.parameters()
        ]:
            work.wait()
        optimizer.step()
        optimizer.zero_grad()
    return model


KINDS = (by_hand, ddp, fsdp, tensor, mesh, pipeline)  # the first is made before any hook
CASES = (*KINDS, *odd_calls.CASES)


def outcome_of(case, recorded):
    def start(**options):
        if not recorded:
            return None
        recorder = stack.enter_context(stepring.start(run=case.__name__, **options))
        if case not in KINDS:
            stack.enter_context(recorder.span("BATCH"))
        return recorder

    store = dist.FileStore(f"store-{case.__name__}-{recorded}", 4)
    dist.init_process_group("gloo", store=store, rank=RANK, world_size=4)
    torch.manual_seed(0)
    Slow.seconds = DELAY_S * recorded
    with contextlib.ExitStack() as stack:
        outcome = case(functools.partial(start, auto_instrument=case in KINDS))
    if case in KINDS:
        weights = [getattr(p, "_local_tensor", p).tolist() for p in outcome.parameters()]
        outcome = hashlib.sha256(repr(weights).encode()).hexdigest()
        # A DDP model that outlives its group joins gloo's threads while it holds the GIL, and
        # PyTorch deadlocks if one of them needs the GIL just then.
        gc.collect()
    dist.barrier()
    dist.destroy_process_group()
    return outcome


if __name__ == "__main__":
    cases = [case for case in CASES if case.__name__ in sys.argv[1:]] or CASES
    outcomes = [{case.__name__: outcome_of(case, each) for case in cases} for each in (False, True)]
    os.write(1, json.dumps({"rank": RANK, "outcomes": outcomes}).encode() + b"\n")
