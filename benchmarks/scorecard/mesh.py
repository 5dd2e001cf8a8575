"""The times of a job with data, tensor and pipeline parallelism, from each rank's work.

A stage is played for all of its ranks at once, as an array by [dp, tp]. It is a generator that
yields whenever it needs a time that another stage has not reached.
"""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from benchmarks.scorecard.timeline import Event, Work

COMPUTE = ("FORWARD", "BACKWARD")
AXES = ("pp", "dp", "tp")  # a rank's number counts through the last of them first


@dataclass(frozen=True)
class MeshJob:
    """A step is one batch, of one or more microbatches."""

    pp: int
    dp: int
    tp: int
    steps: int
    step_s: float  # roughly
    noise: float  # sigma of the logarithm, for each piece of work
    microbatches: int
    layers: int  # in each stage
    gpipe: bool  # or else 1F1B
    blocking_sends: bool  # or else they are awaited after the last backward pass
    sharded: bool  # each layer gathers its parameters, and scatters its gradients
    overlapped: bool  # gathers are issued a layer ahead, and scatters awaited at the end
    clipping: bool  # the gradients' norm is reduced over the world
    accumulation: int  # batches to an update
    checkpoint: float  # in steps
    checkpoint_every: int

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.pp, self.dp, self.tp

    @property
    def ranks(self) -> int:
        return self.pp * self.dp * self.tp

    def name_of(self, axis: str) -> str:
        return "dp_shard" if axis == "dp" and self.sharded else axis

    def updates_at(self, step: int) -> bool:
        return (step + 1) % self.accumulation == 0

    def __str__(self) -> str:
        sizes = zip(AXES, self.shape, strict=True)
        features = {
            " x ".join(f"{axis} {size}" for axis, size in sizes if size > 1): True,
            f"{self.steps} steps of about {self.step_s * 1e3:.0f} ms": True,
            f"noise {self.noise:.0%}": True,
            f"{self.microbatches} microbatches": self.microbatches > 1,
            "GPipe" if self.gpipe else "1F1B": self.pp > 1,
            "blocking sends" if self.blocking_sends else "non-blocking sends": self.pp > 1,
            "sharded with overlap" if self.overlapped else "sharded": self.sharded,
            "clipping": self.clipping,
            f"accumulation {self.accumulation}": self.accumulation > 1,
            f"checkpoints of {self.checkpoint:.1f} steps every {self.checkpoint_every}": (
                self.checkpoint_every
            ),
        }
        return ", ".join(words for words, present in features.items() if present)


class Mismatch(NamedTuple):
    """In this step the rank enters another collective than its peers on the axis do."""

    step: int
    rank: int
    axis: str


def draw_mesh_work(job: MeshJob, rng: np.random.Generator) -> Work:
    """Seconds by [step, turn, pp, dp, tp], for each phase and for the transfers on each axis.

    A phase's turns are by microbatch and layer. Transfers take theirs as they come, and those of
    `pp` belong to the earlier of the two stages.
    """
    pieces = job.microbatches * job.layers
    busy = job.microbatches / (job.microbatches + job.pp - 1)
    forward = rng.uniform(0.24, 0.3) * busy
    shares_and_turns = {
        "DATA": (rng.uniform(0.003, 0.02), 1),
        "FORWARD": (forward, pieces),
        "BACKWARD": (forward * rng.uniform(1.7, 2.2), pieces),
        "OPTIMIZER": (rng.uniform(0.03, 0.1), 1),
        "BETWEEN": (rng.uniform(0.001, 0.01), 1),
        "CHECKPOINT": (job.checkpoint, 1),
        "pp": (rng.uniform(0.01, 0.04), 2 * job.microbatches),
        "dp": (rng.uniform(0.03, 0.12), 3 * pieces if job.sharded else 1),
        "tp": (rng.uniform(0.03, 0.1) * busy, 2 * pieces),
        "world": (0.005, 2),
        "leaving": (0.002, 4 * pieces),  # ranks do not leave a collective at quite the same time
    }
    work = {
        name: share / turns * rng.lognormal(0, job.noise, (job.steps, turns, *job.shape))
        for name, (share, turns) in shares_and_turns.items()
    }
    work["leaving"] *= rng.exponential(1, work["leaving"].shape)
    # Hiccups come to one in 200 of a rank's steps, and to one in 10 of the job's at most.
    phases = ("DATA", *COMPUTE, "OPTIMIZER", "BETWEEN")
    for name in phases:
        shape = work[name].shape
        chance = min(0.005, 0.1 / job.ranks) / len(phases) / shape[1]
        work[name] += (rng.random(shape) < chance) * rng.uniform(0.05, 0.4, shape)
    for name in ("DATA", *COMPUTE):  # caches are cold, and kernels are compiled
        work[name][0, 0] += rng.uniform(0.3, 3) * rng.lognormal(0, 0.2, job.shape)
    return {name: steps * job.step_s for name, steps in work.items()}


def play_mesh(
    job: MeshJob, work: Work, ready: np.ndarray, mismatch: Mismatch | None = None
) -> list[list[Event]]:
    """Each stage's events in order, given when each rank is ready for its first batch."""
    arrivals: dict[tuple, np.ndarray] = {}
    stages = [_Stage(job, work, index, ready[index], arrivals, mismatch) for index in range(job.pp)]
    running = [stage.train() for stage in stages]
    with np.errstate(invalid="ignore"):  # a wait that never began has no length
        while running:
            before = len(arrivals), len(running)
            running = [stage for stage in running if next(stage, "done") != "done"]
            if (len(arrivals), len(running)) == before:
                raise RuntimeError(f"the schedule of {job} cannot go on")
    return [stage.events for stage in stages]


class _Call(NamedTuple):
    """Communication that has been issued."""

    arrivals: list[tuple]  # the keys of all who take part, where they are of several stages
    over: tuple[int, ...]  # the axes of a stage that it joins
    transfer_s: np.ndarray
    span_id: int  # 0 if it blocks


class _Stage:
    def __init__(self, job, work, index, ready, arrivals, mismatch) -> None:
        self.job, self.work, self.index, self.now = job, work, index, ready
        self.arrivals, self.mismatch = arrivals, mismatch
        self.ranks = np.arange(job.ranks).reshape(job.shape)[index]
        self.events: list[Event] = []
        self.step, self.turns, self.span_ids = 0, Counter(), itertools.count(1)
        self.unawaited: list[_Call] = []

    def train(self) -> Iterator[None]:
        job = self.job
        places = zip(AXES, np.unravel_index(self.ranks.ravel(), job.shape), job.shape, strict=True)
        self.mark("RANK_LAYOUT", {job.name_of(axis): at for axis, at, size in places if size > 1})
        for step in range(job.steps):
            self.step, self.turns = step, Counter()
            self.span("DATA")
            self.mark("BATCH_START")
            yield from self.schedule()
            while self.unawaited:
                yield from self.wait(self.unawaited.pop(0))
            if job.updates_at(step):
                if job.pp > 1:
                    yield from self.reduce_gradients()
                if job.clipping:
                    yield from self.wait(self.collective("all_reduce", "world"))
                self.span("OPTIMIZER")
            self.mark("BATCH_END")
            self.spend("BETWEEN")
            if job.checkpoint_every and (step + 1) % job.checkpoint_every == 0:
                self.span("CHECKPOINT")
                yield from self.wait(self.collective("barrier", "world"))
        self.mark("PROCESS_END")

    def schedule(self) -> Iterator[None]:
        job, count = self.job, self.job.microbatches
        ahead = count if job.gpipe else min(job.pp - 1 - self.index, count)
        passes = [("FORWARD", number) for number in range(ahead)]
        for number in range(count):
            passes += [("FORWARD", number + ahead)] * (number + ahead < count)
            passes.append(("BACKWARD", number))
        for done, coming in itertools.pairwise([None, *passes, None]):
            send = self.message("send", *done) if done else []
            # Where the direction turns, a send that blocked by itself would never be received.
            if not (done and coming and done[0] != coming[0]):
                yield from self.wait(*send)
                send = []
            if coming:
                yield from self.wait(*send, *self.message("recv", *coming))
                yield from self.compute(*coming)

    def compute(self, phase: str, microbatch: int) -> Iterator[None]:
        job, backward = self.job, phase == "BACKWARD"
        self.mark(f"{phase}_START", {"microbatch": microbatch} if job.microbatches > 1 else None)
        gather = None
        for layer in range(job.layers):
            if job.sharded:
                yield from self.wait(gather or self.collective("all_gather", "dp"))
                if job.overlapped and layer + 1 < job.layers:
                    gather = self.collective("all_gather", "dp", blocking=False)
            self.spend(phase, microbatch * job.layers + layer)
            if job.tp > 1:
                yield from self.wait(self.collective("all_reduce", "tp"))
            if job.sharded and backward and job.updates_at(self.step):
                if job.overlapped:
                    self.unawaited.append(self.collective("reduce_scatter", "dp", blocking=False))
                else:
                    yield from self.wait(self.collective("reduce_scatter", "dp"))
        last = backward and microbatch == job.microbatches - 1
        if last and job.pp == 1 and job.updates_at(self.step):
            while self.unawaited:
                yield from self.wait(self.unawaited.pop(0))
            yield from self.reduce_gradients()
        self.mark(f"{phase}_END")

    def reduce_gradients(self) -> Iterator[None]:
        if self.job.dp > 1 and not self.job.sharded:
            yield from self.wait(self.collective("all_reduce", "dp"))

    def message(self, op: str, phase: str, microbatch: int) -> list[_Call]:
        """Issues it, if there is a stage at the other end, and gives what must be awaited now."""
        job, backward = self.job, phase == "BACKWARD"
        other = self.index + (1 if (op == "send") != backward else -1)
        if not 0 <= other < job.pp:
            return []
        link, turn = min(self.index, other), 2 * microbatch + backward
        keys = [(self.step, link, turn, stage) for stage in (self.index, other)]
        self.arrivals[keys[0]] = self.now
        peers = self.ranks.ravel() + (other - self.index) * self.ranks.size
        blocking = op == "recv" or job.blocking_sends
        span_id = self.issue({"op": op, "group": "pp", "peer": peers}, blocking)
        call = _Call(keys, (), self.work["pp"][self.step, turn, link], span_id)
        self.unawaited += [] if blocking else [call]
        return [call] if blocking else []

    def collective(self, op: str, axis: str, blocking: bool = True) -> _Call:
        turn, arrival = self.take_turn(axis), self.now
        attributes = {"op": op, "group": self.job.name_of(axis)}
        if self.mismatch and (self.step, axis, turn) == (self.mismatch.step, self.mismatch.axis, 0):
            astray = self.ranks == self.mismatch.rank
            attributes["op"] = np.where(astray, "broadcast", op).ravel()
            arrival = np.where(astray, np.inf, arrival)
        transfers = self.work[axis][self.step, turn]
        if axis == "world":
            stages, over, transfer_s = range(self.job.pp), (0, 1), transfers[0, :1, :1]
        else:
            stages, over = [self.index], (AXES.index(axis) - 1,)
            transfer_s = transfers[self.index].take([0], over[0])
        self.arrivals[self.step, axis, turn, self.index] = arrival
        keys = [(self.step, axis, turn, stage) for stage in stages]
        return _Call(keys, over, transfer_s, self.issue(attributes, blocking))

    def issue(self, attributes: dict, blocking: bool) -> int:
        span_id = 0 if blocking else next(self.span_ids)
        self.mark("COMM_START", attributes | ({} if blocking else {"blocking": False}), span_id)
        return span_id

    def wait(self, *calls: _Call) -> Iterator[None]:
        """Calls that are awaited together end together."""
        began = self.now
        for call in calls:
            while not all(key in self.arrivals for key in call.arrivals):
                yield
            latest = reduce(np.maximum, map(self.arrivals.get, call.arrivals))
            leaving = self.work["leaving"][self.step, :, self.index]
            latest = latest.max(call.over, keepdims=True) if call.over else latest
            lag_s = leaving[self.take_turn("leaving") % len(leaving)]
            self.now = np.maximum(self.now, latest + call.transfer_s + lag_s)
        for call in reversed(calls):
            waited = None
            if call.span_id:
                waited = {"wait_ns": ((self.now - began) * 1e9).astype(np.int64).ravel()}
            self.mark("COMM_END", waited, call.span_id)

    def take_turn(self, name: str) -> int:
        self.turns[name] += 1
        return self.turns[name] - 1

    def span(self, phase: str) -> None:
        self.mark(f"{phase}_START")
        self.spend(phase)
        self.mark(f"{phase}_END")

    def spend(self, phase: str, turn: int = 0) -> None:
        self.now = self.now + self.work[phase][self.step, turn, self.index]

    def mark(self, name: str, attributes=None, span_id: int = 0) -> None:
        step = self.step if span_id or name == "BATCH_START" else None
        self.events.append(Event(name, step, self.now.ravel(), self.now.size, attributes, span_id))
