"""What the loops are made of: real modules, loaders and optimizers, whose work is a sleep."""

import io
import queue
import threading
import time

import torch
from torch.utils.data import DataLoader, Dataset

from benchmarks.loops.clock import clock

sleeps = True  # a run for its weights alone needs none


def work(seconds):
    if sleeps:
        time.sleep(seconds)


def _random(seed, *shape):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed))


class Layer(torch.nn.Module):
    def __init__(self, seconds, dropout):
        super().__init__()
        self.weight = torch.nn.Parameter(_random(0, 4, 4) - 0.5)
        self.seconds, self.dropout = seconds, dropout

    def forward(self, x):
        work(self.seconds)
        y = torch.nn.functional.dropout(x @ self.weight, self.dropout, self.training).tanh()
        if y.requires_grad:
            y.register_hook(lambda _: work(self.seconds))
        return y


class Net(torch.nn.Module):
    """`seconds` forward, and as many backward."""

    def __init__(self, seconds, dropout=0.0, reentrant=None):
        super().__init__()
        self.body, self.head = Layer(seconds / 2, dropout), Layer(seconds / 2, 0.0)
        self.reentrant = reentrant

    def forward(self, x):
        x = self.body(x)
        if self.reentrant is None or not x.requires_grad:
            return self.head(x)
        return torch.utils.checkpoint.checkpoint(self.head, x, use_reentrant=self.reentrant)

    def generate(self, x, tokens):
        for _ in range(tokens):
            x = self.head(self.body(x))
        return x


class SGD(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self, closure=None):
        work(0.002)
        with torch.no_grad():
            for each in self.param_groups[0]["params"]:
                if each.grad is not None:
                    each.sub_(each.grad, alpha=0.01)


class Items(Dataset):
    def __init__(self, count, seconds):
        self.count, self.seconds = count, seconds

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        work(self.seconds)
        return _random(index, 2, 4)


def loader(count, seconds, **options):
    # With its own generator, a loader in another thread takes nothing from dropout's.
    return DataLoader(Items(count, seconds), None, generator=torch.Generator(), **options)


def get_batch(index, seconds):
    with clock.spent("unhooked input"):
        return Items(0, seconds)[index]


def look_ahead(batches):
    """Holds one batch back, as Accelerate's loaders do."""
    iterator = iter(batches)
    current = next(iterator)
    for following in iterator:
        yield current
        current = following
    yield current


def prefetched(batches):
    ready = queue.Queue(2)

    def fill():
        for each in batches:
            ready.put(each)
        ready.put(None)

    threading.Thread(target=fill).start()
    while (batch := ready.get()) is not None:
        yield batch


def endless(batches):
    while True:
        yield from batches


class Upload(io.RawIOBase):
    """A stream with no name, which is slow to begin."""

    def __init__(self, seconds):
        self.seconds = seconds

    def writable(self):
        return True

    def write(self, data):
        work(self.seconds)
        self.seconds = 0
        return len(data)


class Slow:
    """Takes `seconds` to pickle, as a large state does."""

    def __init__(self, seconds):
        self.seconds = seconds

    def __reduce__(self):
        work(self.seconds)
        return int, ()


def in_threads(train, count):
    threads = [threading.Thread(target=train, args=[trial]) for trial in range(count)]
    for each in threads:
        each.start()
    for each in threads:
        each.join()
