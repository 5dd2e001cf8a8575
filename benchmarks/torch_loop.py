"""A plain PyTorch loop: `python -m benchmarks.torch_loop KIND BATCHES`.

For each number on standard input it does that many batches, and answers with a line. Hooks cannot
be taken off again, so a loop with them and one without each need a process.
"""

import itertools
import sys

import torch

import stepring


class IdleModel(torch.nn.Linear):
    def forward(self):
        pass


def turns():
    """Yields once a batch."""
    print(flush=True)
    for line in sys.stdin:
        yield from itertools.repeat(None, int(line))
        print(flush=True)


def real(batches):
    """One weight, so that a batch is as short and as steady as a real one can be."""
    model = torch.nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    loader = torch.utils.data.DataLoader([torch.ones(1)] * batches)
    for _, inputs in zip(turns(), loader, strict=False):
        optimizer.zero_grad()
        model(inputs).sum().backward()
        optimizer.step()


def idle(hooked):
    """A batch's calls, with the work of the loader, autograd and the optimizer taken out."""
    iterators = torch.utils.data.dataloader._BaseDataLoaderIter
    iterators.__next__ = torch.autograd.backward = lambda *_: None
    if hooked:
        stepring.start(auto_instrument=True)
    model = IdleModel(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    iterator = iter(torch.utils.data.DataLoader([0]))
    fetch, backward = iterators.__next__, torch.autograd.backward
    optimizers = sys.modules["torch.optim.optimizer"]
    step_hooks = [
        *optimizers._global_optimizer_pre_hooks.values(),
        *optimizers._global_optimizer_post_hooks.values(),
    ]
    for _ in turns():
        fetch(iterator)
        model()
        backward()
        for hook in step_hooks:
            hook(optimizer, (), {})


if __name__ == "__main__":
    torch.set_num_threads(1)
    kind, count = sys.argv[1:]
    if kind.endswith("-empty-hook"):
        torch.nn.modules.module.register_module_forward_pre_hook(lambda module, args: None)
    if kind.startswith("real"):
        real(int(count))
    else:
        idle(hooked=kind == "idle-hooked")
