"""The less usual ways to communicate, for the ranks of `parallel_job`. Each gives its results."""

import datetime
import threading
import weakref
from unittest import mock

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.utils._python_dispatch import TorchDispatchMode

from stepring.adapters.torch._layout import Layout


def own():
    return torch.full((4,), float(dist.get_rank()))


def compiled(recorder):
    """One is compiled before the recorder opens. It also gives the counts of graphs and breaks."""
    from torch._dynamo.utils import counters

    def whole(x):
        dist.all_reduce(x := x + 1)
        return functional.all_gather_single(x, 0, dist.group.WORLD) * 2

    def parts(x):
        work = dist.all_reduce(x := x + 1, async_op=True)
        work.wait()
        dist.barrier()
        return x * 2

    torch.compiler.reset()
    counters.clear()
    whole = torch.compile(whole, backend="aot_eager", fullgraph=True)
    parts = torch.compile(parts, backend="eager")
    results = [whole(own()).tolist()]
    recorder()
    results += [each(own()).tolist() for each in (whole, parts) for _ in range(2)]
    return results, counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())


def modes(recorder):
    class Passing(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            return function(*args, **kwargs or {})

    recorder()
    world = dist.group.WORLD
    twice = functional.all_reduce(functional.all_reduce(own(), "sum", world), "sum", world)
    results = [twice.tolist()]
    for mode in (Passing(), torch.device("cpu")):
        with mode:
            results.append(functional.all_reduce(own(), "sum", world).wait())
    with torch._subclasses.FakeTensorMode():
        dist.all_reduce(torch.ones(4))
        functional.all_reduce(torch.ones(4), "sum", world)
    return str(results)


def subclasses(recorder):
    """C++ looks for their overrides, and must not take our wrappers for any."""

    class Done(dist.Work):
        def wait(self, timeout=None):
            return True

    class Partial(dist.ProcessGroup):
        def allreduce(self, tensors, opts=None):
            return Done()

    recorder()
    group = Partial(0, 4)
    try:
        group.broadcast([own()])
    except RuntimeError as error:
        return group.allreduce([own()]).wait(), str(error)


def unawaited(recorder):
    recorder()
    first, second, third = own(), own(), own()
    dist.all_reduce(first, async_op=True).get_future().wait()
    waiter = threading.Thread(target=dist.all_reduce(second, async_op=True).wait)
    issuer = threading.Thread(target=dist.all_reduce, args=(third,))
    for thread in (waiter, issuer):
        thread.start()
        thread.join()
    dist.barrier()
    return first.tolist(), second.tolist(), third.tolist()


def groups(recorder):
    recorder()
    some, sparse = dist.new_group([0, 1, 3]), own().to_sparse()
    if dist.get_rank() != 2:
        dist.all_reduce(sparse, group=some)
        dist.monitored_barrier(some)
        dist.destroy_process_group(some)
    some = weakref.ref(some) if dist.get_rank() != 2 else lambda: None
    return sparse.to_dense().tolist(), some() is None


def device(recorder):
    """PyTorch's back end that does nothing stands in for one that only enqueues."""
    from torch.testing._internal.distributed import fake_pg  # noqa: F401

    recorder()
    dist.all_reduce(own(), group=dist.new_group(backend="fake"))


def timeout(recorder):
    recorder()
    group = dist.new_group(timeout=datetime.timedelta(seconds=60))
    group.set_timeout(datetime.timedelta(seconds=0.2))
    message = None
    try:
        if dist.get_rank() == 0:
            dist.all_reduce(own(), group=group)
    except RuntimeError as error:
        message = "Timed out" in str(error)
    dist.barrier()
    return message


def by_program(recorder):
    if opened := recorder():
        opened.emit("RANK_LAYOUT", row=dist.get_rank())
        opened.emit("COMM_START", op="barrier", group="row")
    dist.barrier()
    if opened:
        opened.emit("COMM_END")


def turned_off(recorder):
    recorder(collectives=False)
    dist.barrier()


def broken(recorder):
    recorder()
    with mock.patch.object(Layout, "axes", side_effect=OSError("on purpose")):
        dist.all_reduce(result := own())
    return result.tolist()


CASES = (
    broken,
    compiled,
    modes,
    subclasses,
    unawaited,
    groups,
    device,
    timeout,
    by_program,
    turned_off,
)
