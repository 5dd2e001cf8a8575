"""Draws simulated jobs with data, tensor and pipeline parallelism, and their faults, from a seed.

The true loss is the job's wall time less that of the same draws without the fault. A pipeline's
bubble can hide a delay, so a fault is made as strong as it must be to lengthen the steps by it.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.scorecard.journals import write_hung_run, write_run
from benchmarks.scorecard.mesh import AXES, COMPUTE, MeshJob, Mismatch, draw_mesh_work, play_mesh
from benchmarks.scorecard.simulated import log_uniform
from benchmarks.scorecard.timeline import Work, completed, host_of, training_alone, training_s
from benchmarks.scorecard.truth import FIFTH, HEALTHY, TWENTIETH, Truth, make_missing

# How many runs have a delay of a fifth of a step or more, and how many one of a twentieth.
_RUNS = {
    HEALTHY: (22, 0),
    "fast_minority": (7, 0),
    "uneven_stages": (5, 0),
    "straggler": (36, 28),
    "slow_host": (4, 2),
    "slow_majority": (6, 0),
    "rotating": (8, 0),
    "stall": (8, 0),
    "hang": (20, 0),
    "mismatch": (6, 0),
    "stage_imbalance": (8, 2),
    "work_imbalance": (7, 0),
    "slow_link": (8, 2),
    "input_bound": (5, 0),
}
# As (pp, dp, tp). Each cause goes in turn through those that can have it.
_SHAPES = (
    *((2, 2, 2), (4, 1, 1), (1, 4, 1), (1, 1, 4), (4, 4, 1), (1, 8, 4), (2, 1, 4), (4, 4, 4)),
    *((1, 2, 2), (8, 1, 1), (1, 32, 1), (2, 2, 1), (2, 8, 4), (1, 1, 8), (4, 2, 2), (3, 3, 1)),
    (1, 16, 8),
)
_LARGE = {
    (HEALTHY, 21): (4, 32, 8),
    ("straggler", 34): (2, 256, 8),
    ("straggler", 61): (4, 16, 8),
    ("slow_host", 3): (2, 32, 8),
    ("hang", 19): (4, 32, 8),
}
_CAN_HAVE = {
    "fast_minority": lambda pp, dp, tp: dp * tp >= 4,
    "uneven_stages": lambda pp, dp, tp: pp > 1,
    "slow_host": lambda pp, dp, tp: dp * tp >= 32,
    "slow_majority": lambda pp, dp, tp: dp * tp >= 4,
    "mismatch": lambda pp, dp, tp: max(dp, tp) > 2,  # of two ranks, neither is the odd one
    "stage_imbalance": lambda pp, dp, tp: pp > 1,
    "work_imbalance": lambda pp, dp, tp: dp > 2,
    "slow_link": lambda *shape: bool(_comparable_axes(*shape)),
}
_PHASES = ("DATA", *COMPUTE, "OPTIMIZER")
# Jobs are as long as these allow, of ranks' steps and of stages' forward passes.
_RANK_STEPS, _PASSES = 1600, 640
_LEAST_STEPS, _MOST_STEPS = 20, 80

# The job's work with a fault of some strength, which is roughly the delay in steps.
Fault = Callable[[float], Work]


def make_parallel(directory: Path, seed: int, only: str = "") -> list[Path]:
    """The runs whose names contain `only`. Those already in `directory` are not made again."""
    makers = {
        f"{cause}-{seed}-{number:02}": partial(_simulate, cause, seed, number)
        for cause, counts in _RUNS.items()
        for number in range(sum(counts))
    }
    return make_missing(directory, makers, only)


def _simulate(cause: str, seed: int, number: int, run: Path) -> Truth:
    rng = np.random.default_rng([seed, 100 + list(_RUNS).index(cause), number])
    job = _draw_job(cause, number, rng)
    truth = _draw_truth(job, Truth(cause, seed, ""), number, rng)
    if not truth.healthy and job.checkpoint_every:  # they must cost less than the fault does
        most = truth.delay * _length(truth) / 4 / (job.steps // job.checkpoint_every)
        job = replace(job, checkpoint=min(job.checkpoint, most))
    truth = replace(truth, job=str(job), saves=bool(job.checkpoint_every))
    work = draw_mesh_work(job, rng)
    ready = rng.uniform(2, 20) + rng.uniform(0, 0.2, job.shape)
    if truth.healthy:
        work = _harmless(job, work, cause, rng)
        write_run(run, play_mesh(job, work, ready), rng)
        return replace(truth, net_s=_net_s(job, work, ready, job.steps))
    if truth.type == "hang":
        return _hang(run, job, work, ready, truth, rng)

    def wall_s(work: Work) -> float:
        return float(max(stage[-1].times.max() for stage in play_mesh(job, work, ready)))

    healthy = play_mesh(job, work, ready)
    healthy_s = float(max(stage[-1].times.max() for stage in healthy))
    ends = [event.times[0] for event in healthy[0] if event.name == "BATCH_END"]
    stretch_s = _length(truth) * float(np.median(np.diff(ends[:: job.accumulation])))
    stretch_s /= job.accumulation
    truth, fault, most = _draw_fault(job, work, truth, rng)
    strength, delay = _strength_for(
        truth.delay, most, lambda strength: (wall_s(fault(strength)) - healthy_s) / stretch_s
    )
    faulty = fault(strength)
    write_run(run, play_mesh(job, faulty, ready), rng)
    truth = replace(truth, delay=delay, loss_s=delay * stretch_s)
    truth = replace(truth, net_s=_net_s(job, work, ready, job.steps))
    if job.ranks == job.pp and _length(truth) == job.steps and cause in _SEEN_AS:
        other_type, undo = _SEEN_AS[cause]
        other_loss_s = healthy_s + truth.loss_s - wall_s(undo(work, faulty, truth.ranks[0]))
        truth = replace(truth, other_type=other_type, other_loss_s=other_loss_s)
    return truth


def _net_s(job: MeshJob, work: Work, ready: np.ndarray, steps: int) -> float:
    return training_s(play_mesh(job, training_alone(work), ready)[0], steps)


def _at_the_others_pace(healthy: Work, faulty: Work, stage: int) -> Work:
    other = stage - 1
    paces = {name: faulty[name][:, :, [other]] / healthy[name][:, :, [other]] for name in COMPUTE}
    return healthy | {name: healthy[name] * pace for name, pace in paces.items()}


# In a stage of one rank each looks like the other. With the work that its remedy would leave.
_SEEN_AS = {
    "straggler": ("stage_imbalance", lambda healthy, *_: healthy),
    "stage_imbalance": ("straggler", _at_the_others_pace),
}


def _length(truth: Truth) -> int:
    return truth.steps[1] - truth.steps[0] + 1


def _strength_for(
    delay: float, most: float, delay_of: Callable[[float], float]
) -> tuple[float, float]:
    """The weakest fault tried that gives `delay`, or else the strongest; and the delay it gives."""
    low, high, strength = 0.0, most, min(1.04 * delay, most)
    tried = [(0.0, 0.0)]
    for _ in range(8):
        before, gave = tried[-1]
        tried.append((strength, gives := delay_of(strength)))
        if delay <= gives <= 1.1 * delay or (gives < delay and strength == most):
            break
        low, high = (low, strength) if gives > delay else (strength, high)
        slope = max((gives - gave) / (strength - before), 1e-9)
        strength = min(strength + (1.04 * delay - gives) / slope, 3 * strength, most)
        if not low < strength <= high or strength in dict(tried):
            strength = (low + high) / 2
    return min((each for each in tried if each[1] >= delay), default=max(tried))


def _draw_job(cause: str, number: int, rng: np.random.Generator) -> MeshJob:
    shapes = [shape for shape in _SHAPES if _CAN_HAVE.get(cause, lambda *_: True)(*shape)]
    large = _LARGE.get((cause, number))
    pp, dp, _ = shape = large or shapes[number % len(shapes)]
    sharded = dp > 1 and not large and rng.random() < 0.5
    multiple = 1 if large or pp > 4 else int(rng.choice([1, 2] if pp > 1 else [1, 1, 2, 4]))
    if cause == "stage_imbalance":  # with few microbatches it can cost little
        multiple = max(multiple, 4 // pp)
    steps = min(_RANK_STEPS // math.prod(shape), max(_PASSES // (pp * pp * multiple), 32))
    steps = int(np.clip(steps, _LEAST_STEPS, _MOST_STEPS)) // 4 * 4
    return MeshJob(
        *shape,
        steps=steps,
        step_s=log_uniform(rng, 0.1, 10),
        noise=rng.uniform(0.02, 0.1),
        microbatches=pp * multiple,
        layers=int(rng.integers(2, 5)) if pp == 1 else 1 + sharded,
        gpipe=pp > 1 and rng.random() < 0.4,
        blocking_sends=rng.random() < 0.5,
        sharded=sharded,
        overlapped=rng.random() < 0.5,
        clipping=rng.random() < 0.5,
        accumulation=int(rng.choice([2, 4])) if steps >= 40 and rng.random() < 0.25 else 1,
        checkpoint=rng.uniform(0.3, 2),
        checkpoint_every=steps // 8 * 4 + 4 if rng.random() < 0.35 else 0,
    )


def _draw_truth(job: MeshJob, truth: Truth, number: int, rng: np.random.Generator) -> Truth:
    if truth.healthy:
        return truth
    small = number >= _RUNS[truth.cause][0]
    most = 0.35 if truth.cause.endswith("imbalance") else 1.5
    delay = TWENTIETH if small else FIFTH if rng.random() < 0.4 else log_uniform(rng, FIFTH, most)
    phases = (*_PHASES, "BETWEEN") if truth.cause == "hang" else _PHASES
    rank, phase = int(rng.integers(job.ranks)), phases[number % len(phases)]
    whole = [0, job.steps - 1]
    later = [int(rng.uniform(0.35, 0.55) * job.steps), job.steps - 1]
    once = int(rng.uniform(0.4, 0.8) * job.steps)
    if phase == "OPTIMIZER" or truth.cause == "mismatch":
        once = next(step for step in itertools.count(once) if job.updates_at(step))
    steps = whole if rng.random() < 0.6 else later
    fault = replace(truth, delay=delay, ranks=[rank], phase=phase, steps=steps)
    match truth.cause:
        case "slow_host":
            ranks = [each for each in range(job.ranks) if host_of(each) == host_of(rank)]
            return replace(fault, ranks=ranks, host=host_of(rank))
        case "slow_majority":  # from the start, it would be the same record as a fast minority
            ranks = rng.choice(job.ranks, job.ranks * 3 // 4, replace=False)
            return replace(fault, ranks=sorted(ranks.tolist()), steps=later)
        case "rotating":
            return replace(fault, ranks=[], steps=whole)
        case "stall":  # a single pause much under two steps is one more of the hiccups
            return replace(fault, delay=log_uniform(rng, 2, 60), steps=[once, once])
        case "hang" | "mismatch":
            timeout_s = max(float(rng.choice([60, 600, 1800])), 100 * job.step_s)
            phase = phase if truth.cause == "hang" else None
            return replace(fault, delay=timeout_s / job.step_s, phase=phase, steps=[once, once])
        case "stage_imbalance":
            stage = job.pp - 1 if rng.random() < 0.5 else rng.integers(job.pp)
            ranks = np.arange(job.ranks).reshape(job.pp, -1)[stage].tolist()
            return replace(fault, ranks=ranks, phase=None, steps=whole)
        case "work_imbalance":
            return replace(fault, ranks=[], phase=None, steps=whole)
        case "slow_link":
            return replace(fault, phase=None)
        case "input_bound":
            return replace(fault, ranks=[], phase="DATA", steps=whole)
    return fault


def _scaled(work: Work, factors: np.ndarray) -> Work:
    return work | {name: work[name] * factors for name in COMPUTE}


def _harmless(job: MeshJob, work: Work, cause: str, rng: np.random.Generator) -> Work:
    factors = np.ones((job.steps, 1, job.pp, job.dp * job.tp))
    if cause == "fast_minority":
        width = job.dp * job.tp
        fast = rng.choice(width, rng.integers(1, width // 4 + 1), replace=False)
        first = int(rng.choice([0, job.steps // 2]))
        factors[first:, :, rng.integers(job.pp), fast] = rng.uniform(0.5, 0.85)
    elif cause == "uneven_stages":
        factors *= rng.uniform(0.985, 1.015, (job.pp, 1))
    return _scaled(work, factors.reshape(job.steps, 1, *job.shape))


def _comparable_axes(pp: int, dp: int, tp: int) -> list[str]:
    """Those with three links or groups at least, so that a slow one stands out."""
    counts = {"pp": (pp - 1) * dp * tp, "dp": pp * tp * (dp > 1), "tp": pp * dp * (tp > 1)}
    return [axis for axis, count in counts.items() if count > 2]


def _draw_fault(
    job: MeshJob, work: Work, truth: Truth, rng: np.random.Generator
) -> tuple[Truth, Fault, float]:
    """With the fault come the truth, which it may complete, and its greatest strength."""
    first, last = truth.steps
    hit = np.zeros((job.steps, job.ranks))
    name = truth.phase
    match truth.cause:
        case "stage_imbalance":
            excess = np.full((job.pp, 1, 1), -1 / (job.pp - 1))
            excess[truth.ranks[0] // (job.dp * job.tp)] = 1
            return truth, lambda strength: _scaled(work, 1 + strength * excess), 0.8 * (job.pp - 1)
        case "work_imbalance":
            draws = rng.normal(size=(job.steps, job.microbatches, 1, job.dp, 1))
            draws = draws.repeat(job.layers, axis=1)

            def uneven(sigma: float) -> Work:
                sizes = np.exp(sigma * draws)
                return _scaled(work, sizes / sizes.mean(axis=(1, 3), keepdims=True))

            return truth, uneven, 2.0
        case "slow_link":
            name = str(rng.choice(_comparable_axes(*job.shape)))
            groups = np.moveaxis(np.arange(job.ranks).reshape(job.shape), AXES.index(name), -1)
            group = rng.choice(groups.reshape(-1, groups.shape[-1])).tolist()
            if name == "pp":
                group = group[rng.integers(job.pp - 1) :][:2]
            truth = replace(truth, ranks=group, job=f"{truth.job}, slow on {name}")
            hit[first:, group[0]] = 1  # a transfer's time is kept with the first of its ranks
        case "rotating":
            turns = np.arange(job.steps) // job.accumulation
            hit[np.arange(job.steps), rng.integers(job.ranks, size=job.steps)[turns]] = 1
        case _:
            hit[first : last + 1, truth.ranks or slice(None)] = 1
    shape = work[name].shape
    added = hit.reshape(job.steps, 1, *job.shape) * rng.lognormal(0, job.noise, shape)
    added *= job.step_s / shape[1]
    most = (4 * truth.delay + 2) * job.accumulation * (job.microbatches if name in AXES else 1)
    return truth, lambda strength: work | {name: work[name] + strength * added}, most


def _hang(
    run: Path, job: MeshJob, work: Work, ready: np.ndarray, truth: Truth, rng: np.random.Generator
) -> Truth:
    (rank,), step = truth.ranks, truth.steps[0]
    mismatch, rest_s, healthy = None, 0.0, work
    if truth.cause == "mismatch":
        axes = [axis for axis, size in (("dp", job.dp), ("tp", job.tp)) if size > 2]
        mismatch = Mismatch(step, rank, str(rng.choice(axes)))
    else:
        stuck = work[truth.phase].copy()
        where = step, rng.integers(stuck.shape[1]), *np.unravel_index(rank, job.shape)
        rest_s, stuck[where] = stuck[where], np.inf
        work = work | {truth.phase: stuck}
    stages = play_mesh(job, work, ready, mismatch)
    truth = replace(truth, net_s=_net_s(job, healthy, ready, completed(stages[0])))
    return write_hung_run(run, stages, truth, truth.delay * job.step_s, rest_s, rng)
