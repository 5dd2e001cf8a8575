"""One rank of a job whose step is 100 ms of work, with a collective after each millisecond.

First it takes steps with and without the wrappers in turn, and prints what they add to the thread's
time. Then it prints a line, takes recorded steps while its flusher is watched, and prints another.
"""

import os
import statistics
import sys
import time

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

import stepring

CALLS, PAIRS, WATCHED_STEPS = 100, 75, 150
PLACES = [
    (dist.ProcessGroup, "allreduce"),
    (dist.Work, "wait"),
    (torch.ops._c10d_functional.all_reduce, "_op"),
    (torch.ops._c10d_functional.wait_tensor, "_op"),
]
KINDS = {
    "blocking": dist.all_reduce,
    "functional": lambda tensor: functional.all_reduce(tensor, "sum", dist.group.WORLD).wait(),
}


def step(recorder, call, memory, tensor):
    """The thread's time in each call. The work between them empties the caches."""
    times = []
    with recorder.span("BATCH"):
        due = time.perf_counter()
        for _ in range(CALLS):
            due += 0.1 / CALLS
            memory.add_(1)
            while time.perf_counter() < due:
                pass
            began = time.thread_time_ns()
            call(tensor)
            times.append(time.thread_time_ns() - began)
    return statistics.median(times)


def main(kind):
    torch.set_num_threads(1)
    rank = int(os.environ["RANK"])
    dist.init_process_group("gloo", store=dist.FileStore("store", 2), rank=rank, world_size=2)
    arguments = KINDS[kind], torch.zeros(1 << 19), torch.zeros(16)
    bare = [vars(owner)[name] for owner, name in PLACES]
    with stepring.start(on_full="wait") as recorder:
        wrapped = [vars(owner)[name] for owner, name in PLACES]

        def timed(functions):
            for (owner, name), function in zip(PLACES, functions, strict=True):
                setattr(owner, name, function)
            return step(recorder, *arguments)

        added = statistics.median(-timed(bare) + timed(wrapped) for _ in range(PAIRS))
        os.write(1, b"%f\n" % added)
        for _ in range(WATCHED_STEPS):
            step(recorder, *arguments)
        os.write(1, b"\n")
        sys.stdin.readline()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
