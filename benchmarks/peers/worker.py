"""Measures one tool: `python -m benchmarks.peers.worker TOOL MEASURE SIZE ENDPOINT`.

It writes result.json, with `made` and `kept` for the spans named FORWARD.
"""

import itertools
import json
import random
import sys
import threading
import time
from array import array
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.peers import tools

THREADS = (1, 8)
CALLS_IN_BATCH = 100
STEPS = 5000
STEPS_IN_TURN = 5
STEP_S = 1e-3
GROUPS = 20
STUDENT_T = 2.09  # 95%, for the mean of GROUPS values

CALLS = """
def loop(samples):
    for first in range(0, len(samples), CALLS_IN_BATCH):
        step = first
        {BATCH}
            for step in range(first, first + CALLS_IN_BATCH):
                start = now()
                {FORWARD}
                    pass
                samples[step] = now() - start
"""

TRAINING = """
def loop(steps):
    for step in steps:
        {DATA}
            inputs, labels = next(batches)
        {BATCH}
            {FORWARD}
                loss = criterion(model(inputs), labels)
            {BACKWARD}
                loss.backward()
            {OPTIMIZER}
                optimizer.step()
                optimizer.zero_grad()
"""

BARE = tools.Tool(None, {})


def build(template, tool, **names):
    """The template's `loop`, with the tool's spans written into it."""
    blocks = {}
    for name in ("DATA", "BATCH", "FORWARD", "BACKWARD", "OPTIMIZER"):
        source = (name == "BATCH" and tool.batch) or tool.span
        blocks[name] = f"with {source.format(name=repr(name))}:" if source else "if True:"
    names |= tool.names
    exec(template.format(**blocks), names)
    return names["loop"]


def time_calls(tool, calls, threads):
    """The nanoseconds of each call, between two readings of the clock."""
    model = sys.modules["torch"].nn.Linear(1, 1) if tool.batch else None
    loop = build(CALLS, tool, now=time.perf_counter_ns, CALLS_IN_BATCH=CALLS_IN_BATCH, model=model)
    together = threading.Barrier(threads)

    def run(samples):
        together.wait()
        loop(samples)
        return samples

    shares = [array("q", bytes(8 * calls // threads)) for _ in range(threads)]
    with ThreadPoolExecutor(threads) as pool:
        samples = np.concatenate(list(pool.map(run, shares)))
    loop(array("q", bytes(8 * CALLS_IN_BATCH)))  # TraceML holds a thread's last spans until now
    tool.flush()
    return samples


def measure_calls(tool, calls):
    time_calls(tool, calls // 10, 1)
    result = {"made": calls // 10 + CALLS_IN_BATCH, "percentiles": []}
    for threads in THREADS:
        clock = np.median(time_calls(BARE, calls, 1))
        samples = time_calls(tool, calls, threads) - clock
        result["percentiles"] += np.percentile(samples, [50, 99, 99.9]).tolist()
        result["made"] += calls + CALLS_IN_BATCH
    return result


def training(width):
    """The names that TRAINING needs, for a classifier of three layers."""
    import torch
    from torch import nn

    torch.set_num_threads(1)
    torch.manual_seed(0)
    layers = nn.Linear(64, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    model = nn.Sequential(*layers, nn.Linear(width, 10))
    data = [(torch.randn(64, 64), torch.randint(10, (64,))) for _ in range(64)]
    return {
        "model": model,
        "batches": itertools.cycle(data),
        "criterion": nn.CrossEntropyLoss(),
        "optimizer": torch.optim.SGD(model.parameters(), lr=1e-4),
    }


def seconds_for(loop, steps):
    start = time.perf_counter()
    loop(steps)
    return time.perf_counter() - start


def width_for_step():
    """The width at which a step takes about STEP_S on this machine."""

    def error(width):
        loop = build(TRAINING, BARE, **training(width))
        return abs(min(seconds_for(loop, range(1)) for _ in range(20)) - STEP_S)

    return min(range(64, 768, 32), key=error)


def background_seconds(tool):
    """The CPU time of all threads but this one, in this process and in the tool's own."""
    clocks = [~pid << 3 | 2 for pid in tool.processes]  # what clock_getcpuclockid(3) gives
    return time.process_time() - time.thread_time() + sum(map(time.clock_gettime, clocks))


def measure_steps(tool, width):
    """Short turns with and without spans cancel the machine's drift.

    They also spread the tool's background work over both. So if there is any, it is measured by
    itself afterwards, with every step recorded.
    """
    names = training(width)
    loops = build(TRAINING, BARE, **names), build(TRAINING, tool, **names)
    done = STEPS // 10
    loops[1](range(done))
    before = background_seconds(tool)
    seconds = np.zeros((STEPS // 2 // STEPS_IN_TURN, 2))
    order = random.Random(0)  # a fixed pattern could fall in step with the allocator's
    for pair in seconds:
        for which in order.sample((0, 1), 2):
            pair[which] = seconds_for(loops[which], range(done, done + STEPS_IN_TURN))
        done += STEPS_IN_TURN
    bare, recorded = seconds.reshape(GROUPS, -1, 2).mean(axis=1).T / STEPS_IN_TURN
    slowdowns = (recorded - bare) / bare.mean()

    if background_seconds(tool) - before > STEP_S:
        tool.flush()
        before = background_seconds(tool)
        loops[1](range(done, done + STEPS))
        done += STEPS
        tool.flush()
    return {
        "made": done,
        "step_s": bare.mean(),
        "slowdown": slowdowns.mean(),
        "error": STUDENT_T * slowdowns.std(ddof=1) / GROUPS**0.5,
        "background": max(background_seconds(tool) - before, 0) / STEPS / bare.mean(),
    }


def main(name, measure, size, endpoint):
    life = getattr(tools, name)(endpoint)
    result = {"calls": measure_calls, "steps": measure_steps}[measure](next(life), int(size))
    Path("result.json").write_text(json.dumps(result | {"kept": next(life)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
