"""Draws simulated jobs and their faults from a seed.

The true loss is the job's wall time less that of the same draws without the fault. For a hang, it
is the time from when the rank would have gone on to the end of the job.
"""

import itertools
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.scorecard.journals import write_hung_run, write_run
from benchmarks.scorecard.timeline import (
    RANKS_A_HOST,
    Event,
    Job,
    Work,
    completed,
    draw_work,
    host_of,
    play,
    training_alone,
    training_s,
)
from benchmarks.scorecard.truth import HEALTHY, Truth, make_missing

_RUNS = {
    HEALTHY: 60,
    "straggler": 48,
    "slow_host": 14,
    "rotating": 22,
    "stall": 22,
    "hang": 22,
    "input_bound": 13,
    "checkpoint_pressure": 13,
    "checkpoint_skew": 13,
    "slowdown": 13,
}
# Each cause goes through the sizes in turn, so that every one meets the least and the most.
_SIZES = (2, 512, 8, 64, 4, 16, 256, 2, 32, 3, 128, 8, 24)
_RANK_STEPS = 512 * 80
_SMALL_EVERY = 11  # one run in so many has a delay under a fifth of a step
_OWN_PHASES = ("DATA", "FORWARD", "OPTIMIZER")
# These causes have further runs in BACKWARD, as many as in each of those phases.
_IN_ANY_PHASE = ("straggler", "slow_host", "rotating", "stall", "hang")


def make_simulated(
    directory: Path, seed: int, only: str = "", *, collectives: bool = True
) -> list[Path]:
    """The runs whose names contain `only`. Those already in `directory` are not made again.

    Without `collectives` the jobs are the same, and their record has no COMM span or layout.
    """
    makers = {}
    for cause, count in _RUNS.items():
        in_backward = round(count / len(_OWN_PHASES)) if cause in _IN_ANY_PHASE else 0
        truth = Truth(cause, seed, "", collectives=collectives)
        for number in range(count + in_backward):
            makers[f"{cause}-{seed}-{number:02}"] = partial(_simulate, truth, number)
    return make_missing(directory, makers, only)


def _simulate(truth: Truth, number: int, run: Path) -> Truth:
    rng = np.random.default_rng([truth.seed, list(_RUNS).index(truth.cause), number])
    sizes = [size for size in _SIZES if size > RANKS_A_HOST or truth.cause != "slow_host"]
    job = _draw_job(sizes[number % len(sizes)], rng)
    in_backward = number >= _RUNS[truth.cause]
    small = number % _SMALL_EVERY == _SMALL_EVERY - 1 and not in_backward
    truth = _draw_fault(job, truth, small, ("BACKWARD",) if in_backward else _OWN_PHASES, rng)
    job = _fit_checkpoints(job, truth, rng)
    truth = replace(truth, job=str(job), saves=bool(job.checkpoint_every))
    work = draw_work(job, rng)
    ready = rng.uniform(2, 20) + rng.uniform(0, 0.2, job.ranks)
    twin = list(play(job, training_alone(work), ready))
    truth = replace(truth, net_s=training_s(twin, job.steps))
    if truth.cause == HEALTHY:
        write_run(run, [_record(job, work, ready, truth)], rng)
        return truth
    if truth.cause == "hang":
        return _hang(run, job, work, ready, truth, rng)
    slowed = work[truth.phase] + _delays(job, truth, rng)
    events = _record(job, work | {truth.phase: slowed}, ready, truth)
    write_run(run, [events], rng)
    *_, healthy_end = play(job, work, ready)
    return replace(truth, loss_s=float(events[-1].times.max() - healthy_end.times.max()))


def _record(job: Job, work: Work, ready: np.ndarray, truth: Truth) -> list[Event]:
    unseen = () if truth.collectives else ("COMM_START", "COMM_END", "RANK_LAYOUT")
    return [event for event in play(job, work, ready) if event.name not in unseen]


def log_uniform(rng: np.random.Generator, least: float, most: float) -> float:
    return float(np.exp(rng.uniform(np.log(least), np.log(most))))


def _draw_job(ranks: int, rng: np.random.Generator) -> Job:
    steps = min(_RANK_STEPS // ranks, 8 * int(rng.integers(15, 51)))
    epoch_steps = 8 * max(steps // 8 // int(rng.integers(2, 6)), 3) if rng.random() < 0.6 else 0
    checkpoint, every = 0.0, 0
    if (kind := rng.random()) < 0.25:
        checkpoint, every = 30.0, 8 * (steps // 16 + 1)  # once
    elif kind < 0.5:
        checkpoint, every = rng.uniform(0.5, 3), epoch_steps or 48
    return Job(
        ranks=ranks,
        steps=steps,
        step_s=log_uniform(rng, 0.01, 2),
        noise=rng.uniform(0.02, 0.1),
        accumulation=int(rng.choice([2, 4])) if rng.random() < 0.2 else 1,
        own_allreduce=rng.random() < 0.15,
        broadcast=rng.random() < 0.2,
        epoch_steps=epoch_steps,
        validation=rng.uniform(2, 10) if epoch_steps and rng.random() < 0.6 else 0.0,
        validators=1 if rng.random() < 0.3 else ranks,
        checkpoint=checkpoint,
        checkpoint_every=every,
        writers=1 if rng.random() < 0.5 else ranks,
        barrier=rng.random() < 0.4,
    )


def _draw_fault(
    job: Job, truth: Truth, small: bool, phases: tuple[str, ...], rng: np.random.Generator
) -> Truth:
    delay = rng.uniform(0.05, 0.15) if small else log_uniform(rng, 0.2, 2)
    rank, phase = int(rng.integers(job.ranks)), str(rng.choice(phases))
    last = job.steps - 1
    middle = int(rng.uniform(0.35, 0.65) * job.steps)
    stretch = ([0, last], [0, last], [middle, last], [0, middle])[rng.integers(4)]
    once = int(rng.uniform(0.2, 0.9) * job.steps)
    if phase == "OPTIMIZER":
        once = next(step for step in itertools.count(once) if job.updates_at(step))
    fault = replace(truth, delay=delay, ranks=[rank], phase=phase, steps=stretch)
    match truth.cause:
        case "straggler":
            return fault
        case "slow_host":
            host = host_of(rank)
            ranks = [each for each in range(job.ranks) if host_of(each) == host]
            return replace(fault, ranks=ranks, host=host)
        case "rotating":
            return replace(fault, ranks=[], steps=[0, last])
        case "stall":  # a single pause much under two steps is one more of the hiccups
            return replace(fault, delay=log_uniform(rng, 2, 60), steps=[once, once])
        case "hang":
            timeout_s = max(float(rng.choice([10, 60, 600, 1800])), 100 * job.step_s)
            return replace(fault, delay=timeout_s / job.step_s, steps=[once, once])
        case "input_bound":
            return replace(fault, ranks=[], phase="DATA", steps=[0, last])
        case "checkpoint_pressure":
            return replace(fault, ranks=[], phase="CHECKPOINT", steps=[0, last])
        case "checkpoint_skew":
            return replace(fault, phase="CHECKPOINT", steps=[0, last])
        case "slowdown":
            phase = str(rng.choice(["FORWARD", "BACKWARD", "OPTIMIZER"]))
            first = int(rng.uniform(0.15, 0.5) * job.steps)
            return replace(fault, ranks=[], phase=phase, steps=[first, last])
    return truth


def _fit_checkpoints(job: Job, truth: Truth, rng: np.random.Generator) -> Job:
    every = 4 * int(rng.integers(3, 8))
    if truth.cause == "checkpoint_pressure":  # all of their time is the fault
        return replace(job, checkpoint=0.0, checkpoint_every=every)
    if truth.cause == "checkpoint_skew":
        job = replace(job, checkpoint=rng.uniform(0.5, 2), checkpoint_every=every)
        job = replace(job, writers=job.ranks)
    if truth.cause == HEALTHY or not job.checkpoint_every:
        return job
    # Ordinary checkpoints must not cost more than the fault, or they would be the right answer.
    lost = truth.delay * (truth.steps[1] - truth.steps[0] + 1)
    most = lost / 4 / (job.steps // job.checkpoint_every)
    return replace(job, checkpoint=min(job.checkpoint, most))


def _delays(job: Job, truth: Truth, rng: np.random.Generator) -> np.ndarray:
    """Seconds that the fault adds to its phase, by step and rank."""
    first, last = truth.steps
    hit = np.zeros((job.steps, job.ranks))
    if truth.cause == "rotating":
        turns = np.arange(job.steps) // (job.accumulation * int(rng.choice([1, 1, 2, 4])))
        in_order = rng.random() < 0.5
        culprits = turns % job.ranks if in_order else rng.integers(job.ranks, size=job.steps)[turns]
        hit[np.arange(job.steps), culprits] = 1
    elif truth.cause == "checkpoint_pressure":
        hit[:, : job.writers] = 1
    elif truth.cause == "slowdown" and rng.random() < 0.7:  # the rest come all at once
        hit[first:] = np.linspace(0, 1, job.steps - first)[:, None]
    else:
        hit[first : last + 1, truth.ranks or slice(None)] = 1
    # A phase that comes once in several steps takes the delay of them all.
    if truth.cause != "stall":
        hit *= {"CHECKPOINT": job.checkpoint_every, "OPTIMIZER": job.accumulation}.get(
            truth.phase, 1
        )
    return hit * truth.delay * job.step_s * rng.lognormal(0, job.noise, hit.shape)


def _hang(
    run: Path, job: Job, work: Work, ready: np.ndarray, truth: Truth, rng: np.random.Generator
) -> Truth:
    (rank,), step = truth.ranks, truth.steps[0]
    stuck = work[truth.phase].copy()
    stuck[step, rank] = np.inf
    events = _record(job, work | {truth.phase: stuck}, ready, truth)
    rest_s = work[truth.phase][step, rank]
    twin = list(play(job, training_alone(work), ready))
    truth = replace(truth, net_s=training_s(twin, completed(events)))
    return write_hung_run(run, [events], truth, truth.delay * job.step_s, rest_s, rng)
