"""What auto-instrumentation adds to a batch of a plain PyTorch loop.

A real batch varies by more than the whole gate. So this goes through the real hooks, in a loop's
order, with the work of the loader, autograd and the optimizer taken out.
"""

import sys
from collections import OrderedDict

import torch

from benchmarks.gates import Gate, Work
from stepring.adapters._torch_hooks import Hooks

BATCHES = 20_000


class IdleModel(torch.nn.Linear):
    def forward(self):
        pass


def batches_with(name, fetch, backward, step_hooks):
    model = IdleModel(1, 1)
    optimizer, iterator = object(), object()

    def loop(count):
        for _ in range(count):
            fetch(iterator)
            model()
            backward()
            for hook in step_hooks:
                hook(optimizer, (), {})

    return Work(name, loop, BATCHES)


def test_hooks(recorder, journalled, measure, sdk_span, monkeypatch):
    def idle(*args):
        pass

    optimizers, loaders = sys.modules["torch.optim.optimizer"], torch.utils.data.dataloader
    iterators = loaders._BaseDataLoaderIter
    monkeypatch.setattr(iterators, "__next__", idle)
    monkeypatch.setattr(torch.autograd, "backward", idle)
    for owner, name in [
        (loaders.DataLoader, "__iter__"),
        (torch.optim.Optimizer, "__init__"),
        (torch, "save"),
        (torch.serialization, "save"),
    ]:
        monkeypatch.setattr(owner, name, getattr(owner, name))  # to be put back afterwards
    monkeypatch.setattr(optimizers, "_global_optimizer_pre_hooks", OrderedDict())
    monkeypatch.setattr(optimizers, "_global_optimizer_post_hooks", OrderedDict())
    hooks = Hooks(lambda: recorder)
    hooks.install()
    step_hooks = [
        *optimizers._global_optimizer_pre_hooks.values(),
        *optimizers._global_optimizer_post_hooks.values(),
    ]
    work = batches_with(
        "PyTorch hooks, a batch", iterators.__next__, torch.autograd.backward, step_hooks
    )
    bare = batches_with("no hooks", idle, idle, [])

    def unhooked(count):
        with hooks.resting():
            bare.loop(count)

    done = measure(work, Gate(sdk_span, 1 / 2), over=Work(bare.name, unhooked, BATCHES))

    counts = {row["name"]: row["count"] for row in journalled()["spans"]}
    names = ("DATA", "BATCH", "BACKWARD", "OPTIMIZER", "FORWARD")
    assert {name: counts.get(name) for name in names} == dict.fromkeys(names, done)
