"""The times of a synchronous data-parallel job, from how long each rank works in each phase."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

RANKS_A_HOST = 8
_OPS = {"reduce": "all_reduce", "broadcast": "broadcast", "barrier": "barrier"}


@dataclass(frozen=True)
class Job:
    """A step is one batch. Lengths without a unit are in steps."""

    ranks: int
    steps: int
    step_s: float
    noise: float  # sigma of the logarithm, for each rank, step and phase
    accumulation: int  # batches to an update; only the last of them synchronises
    own_allreduce: bool  # gradients are reduced in a span of the user's, not in BACKWARD
    broadcast: bool  # of buffers, at the start of the FORWARD that follows an update
    epoch_steps: int  # 0 for no epochs
    validation: float
    validators: int  # this many ranks, from 0
    checkpoint: float
    checkpoint_every: int
    writers: int
    barrier: bool  # after a checkpoint, outside any span

    def updates_at(self, step: int) -> bool:
        return (step + 1) % self.accumulation == 0

    def ends_epoch_at(self, step: int) -> bool:
        return bool(self.epoch_steps) and (step + 1) % self.epoch_steps == 0

    def saves_at(self, step: int) -> bool:
        return bool(self.checkpoint_every) and (step + 1) % self.checkpoint_every == 0

    def __str__(self) -> str:
        features = {
            f"{self.ranks} ranks, {self.steps} steps of {self.step_s * 1e3:.0f} ms": True,
            f"noise {self.noise:.0%}": True,
            f"accumulation {self.accumulation}": self.accumulation > 1,
            "ALLREDUCE": self.own_allreduce,
            "broadcast": self.broadcast,
            f"epochs of {self.epoch_steps}": self.epoch_steps,
            f"validation on {self.validators}": self.validation,
            f"checkpoints of {self.checkpoint:.1f} steps every {self.checkpoint_every}"
            f" on {self.writers}": self.checkpoint_every,
            "barrier": self.checkpoint_every and self.barrier,
        }
        return ", ".join(words for words, present in features.items() if present)


# Seconds by [step, rank], for each phase and each kind of collective.
Work = dict[str, np.ndarray]


class Event(NamedTuple):
    name: str
    step: int | None
    times: np.ndarray  # by rank; infinite for one that never gets there
    ranks: int  # this many record it, from 0
    attributes: dict | None = None  # a value that is an array is by rank
    span_id: int = 0  # of a call that does not block


def draw_work(job: Job, rng: np.random.Generator) -> Work:
    shape = (job.steps, job.ranks)
    shares = {
        "DATA": rng.uniform(0.003, 0.02),
        "FORWARD": rng.uniform(0.25, 0.35),
        "OPTIMIZER": rng.uniform(0.03, 0.12),
        "between": rng.uniform(0.001, 0.01),
        "reduce": rng.uniform(0.03, 0.15),
    }
    shares["BACKWARD"] = 1 - sum(shares.values())
    shares |= {"broadcast": 0.005, "barrier": 0.005}
    shares |= {"VALIDATION": job.validation, "CHECKPOINT": job.checkpoint}
    work = {name: share * rng.lognormal(0, job.noise, shape) for name, share in shares.items()}

    # A collective takes the same time on every rank, but for a jitter in leaving it.
    for name in ("reduce", "broadcast", "barrier"):
        work[name] = work[name][:, :1] + rng.exponential(0.003, shape)
    # Hiccups come to one in 200 of a rank's steps, and to one in 10 of the job's at most.
    phases = ("DATA", "FORWARD", "BACKWARD", "OPTIMIZER", "between")
    chance = min(0.005, 0.1 / job.ranks) / len(phases)
    for name in phases:
        work[name] += (rng.random(shape) < chance) * rng.uniform(0.05, 0.4, shape)
    if job.epoch_steps:  # the loader's workers start
        firsts = work["DATA"][:: job.epoch_steps]
        firsts += rng.uniform(0.1, 0.6) * rng.lognormal(0, job.noise, firsts.shape)
    for name in ("DATA", "FORWARD", "BACKWARD"):  # caches are cold, and kernels are compiled
        work[name][0] += rng.uniform(1, 10) * rng.lognormal(0, 0.2, job.ranks)
    work["VALIDATION"][:, job.validators :] = 0
    work["CHECKPOINT"][:, job.writers :] = 0
    return {name: steps * job.step_s for name, steps in work.items()}


def play(job: Job, work: Work, ready: np.ndarray) -> Iterator[Event]:
    """Every event in order, given when each rank is ready for its first batch."""
    now = ready

    def mark(name: str, step: int | None = None, ranks: int = job.ranks) -> Event:
        return Event(name, step, now, ranks)

    def meet(collective: str) -> Iterator[Event]:
        nonlocal now
        call = {"op": _OPS[collective], "group": "world"}
        yield mark("COMM_START")._replace(attributes=call)
        now = now.max() + work[collective][step]
        yield mark("COMM_END")

    def span(name, *, first=None, last=None, ranks=job.ranks) -> Iterator[Event]:
        nonlocal now
        yield mark(f"{name}_START", ranks=ranks)
        if first:
            yield from meet(first)
        if name in work:
            now = now + work[name][step]
        if last:
            yield from meet(last)
        yield mark(f"{name}_END", ranks=ranks)

    yield mark("RANK_LAYOUT")._replace(attributes={"dp": np.arange(job.ranks)})
    for step in range(job.steps):
        updates = job.updates_at(step)
        if job.epoch_steps and step % job.epoch_steps == 0:
            yield mark("EPOCH_START")
        yield from span("DATA")
        yield mark("BATCH_START", step)
        broadcasts = job.broadcast and job.updates_at(step - 1)
        yield from span("FORWARD", first="broadcast" if broadcasts else None)
        yield from span("BACKWARD", last="reduce" if updates and not job.own_allreduce else None)
        if updates:
            if job.own_allreduce:
                yield from span("ALLREDUCE", last="reduce")
            yield from span("OPTIMIZER")
        yield mark("BATCH_END")
        now = now + work["between"][step]
        if job.validation and job.ends_epoch_at(step):
            shared = "barrier" if job.validators == job.ranks else None  # metrics are reduced
            yield from span("VALIDATION", last=shared, ranks=job.validators)
        if job.saves_at(step):
            yield from span("CHECKPOINT", ranks=job.writers)
            if job.barrier:
                yield from meet("barrier")
        if job.ends_epoch_at(step) or (job.epoch_steps and step == job.steps - 1):
            yield mark("EPOCH_END")
    yield mark("PROCESS_END")


def training_alone(work: Work) -> Work:
    """With no checkpoint or validation, and a first step as warm as the second."""
    warm = {name: np.concatenate([each[1:2], each[1:]]) for name, each in work.items()}
    return warm | {name: 0 * work[name] for name in ("CHECKPOINT", "VALIDATION") if name in work}


def completed(events: list[Event]) -> int:
    """Rank 0's batches."""
    return sum(each.name == "BATCH_END" and bool(np.isfinite(each.times[0])) for each in events)


def training_s(events: list[Event], steps: int) -> float:
    """Rank 0's time over its first steps, less its waits for input."""

    def times(name: str) -> np.ndarray:
        return np.array([each.times[0] for each in events if each.name == name][:steps])

    ends = times("BATCH_END")
    batches, waits = ends - times("BATCH_START"), times("DATA_END") - times("DATA_START")
    return float(ends[-1] - ends[0] - waits[1:].sum() + batches[0])


def host_of(rank: int) -> str:
    return f"node-{rank // RANKS_A_HOST:02}"
