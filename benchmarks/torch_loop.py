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


def add_empty_hooks():
    """In Python, at the five places where stepring has its own."""

    def wrapped(function):
        return lambda *args, **kwargs: function(*args, **kwargs)

    iterators = torch.utils.data.dataloader._BaseDataLoaderIter
    iterators.__next__ = wrapped(iterators.__next__)
    torch.autograd.backward = wrapped(torch.autograd.backward)
    torch.nn.modules.module.register_module_forward_pre_hook(lambda module, args: None)
    optimizers = sys.modules["torch.optim.optimizer"]
    optimizers.register_optimizer_step_pre_hook(lambda optimizer, args, kwargs: None)
    optimizers.register_optimizer_step_post_hook(lambda optimizer, args, kwargs: None)


def real(batches, hook):
    """One weight, so that a batch is as short and as steady as a real one can be."""
    hook()
    model = torch.nn.Linear(1, 1, bias=False)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6)
    loader = torch.utils.data.DataLoader([torch.ones(1)] * batches)
    for _, inputs in zip(turns(), loader, strict=False):
        optimizer.zero_grad()
        model(inputs).sum().backward()
        optimizer.step()


def idle(hook):
    """A batch's calls, with the work of the loader, autograd and the optimizer taken out."""
    iterators = torch.utils.data.dataloader._BaseDataLoaderIter
    iterators.__next__ = torch.autograd.backward = lambda *_: None
    hook()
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
    work, _, hooks = kind.partition("-")
    hook = {
        "": lambda: None,
        "empty": add_empty_hooks,
        "hooked": lambda: stepring.start(auto_instrument=True),
    }[hooks]
    real(int(count), hook) if work == "real" else idle(hook)
