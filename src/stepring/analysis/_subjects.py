"""What the rules are asked about in a window: the metrics of each scope, and whom they concern."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from statistics import NormalDist

import numpy as np
import numpy.typing as npt

from stepring.analysis._measures import Mask, Measured, middle
from stepring.analysis._processes import SECOND
from stepring.analysis._windows import BATCH, DATA, FORWARD, OPTIMIZER, Seconds

_LATE_SHARE = 0.1  # of a step
_SAME_RANK = 0.7
_BASELINE_STEPS = 16
FAINT = 4  # a delay so many times smaller than a straggler's usual one is not its doing


@dataclass(frozen=True)
class Subject:
    scope: str
    metrics: dict[str, float]
    steps: tuple[int, int]  # the first and the last
    start_ns: int
    end_ns: int
    rank: int | None = None
    ranks: list[int] = field(default_factory=list)
    phase: str | None = None
    step: int | None = None


@dataclass
class History:
    """What one window leaves for the next."""

    baseline_s: float | None = None
    baseline_phases: dict[int, float] = field(default_factory=dict)
    since_checkpoint_s: float = 0.0
    usual_steps: dict[int, float] = field(default_factory=dict)


def subjects_of(window: Measured, history: History, *, all_ranks: bool) -> list[Subject]:
    """The window itself comes first. Brings `history` up to date."""
    straggler, delays = _straggler(window)
    return [
        _over(window, "window", _window_metrics(window, straggler)),
        *filter(None, [straggler, _input(window), _slowdown(window, delays, history)]),
        *_checkpoints(window, history),
        *_stalls(window, all_ranks=all_ranks),
    ]


def each_rank(window: Measured) -> list[Subject]:
    lateness = window.late_s[window.ordinary].mean(axis=0)
    return [_over(window, "rank", {"late_s": late}, places=[i]) for i, late in enumerate(lateness)]


def _over(
    window: Measured,
    scope: str,
    metrics: dict[str, float],
    where: Mask | None = None,
    *,
    places: npt.ArrayLike = (),
    phase: str | None = None,
    step: int | None = None,
) -> Subject:
    """`where` picks steps, and `places` ranks, the worst first."""
    grid = window.grid
    first, last = (0, -1) if where is None else np.flatnonzero(where)[[0, -1]]
    ranks = grid.ranks[np.asarray(places, int)].tolist()
    return Subject(
        scope,
        {name: float(value) for name, value in metrics.items()},
        (int(grid.steps[first]), int(grid.steps[last])),
        int(grid.end_ns[first - 1]) if first else grid.start_ns,
        int(grid.end_ns[last]),
        rank=ranks[0] if ranks else None,
        ranks=sorted(ranks),
        phase=phase,
        step=step,
    )


def _whole(window: Measured) -> float:
    """What was measured in the ordinary steps went on in the others too."""
    return len(window.ordinary) / int(window.ordinary.sum())


def _window_metrics(window: Measured, straggler: Subject | None) -> dict[str, float]:
    grid, ordinary = window.grid, window.ordinary
    step_s = float(window.step_s[ordinary].mean())
    metrics = {
        "steps": len(grid.steps),
        "ranks": len(grid.ranks),
        "window_s": (int(grid.end_ns[-1]) - grid.start_ns) / SECOND,
        "step_s": window.median_step_s,
    }
    in_batches = 0.0
    for column, mean in zip(window.columns, window.usual_s[:, ordinary].mean(axis=1), strict=True):
        in_batches += mean * (column.place >= BATCH)
        name = re.sub(r"\W", "_", column.name.lower(), flags=re.ASCII)
        if column.number != column.place:
            metrics[f"span_{name}_s"] = mean
        elif name in ("data", "forward", "backward", "optimizer", "between"):
            metrics[f"{name}_s"] = metrics.get(f"{name}_s", 0) + mean
    if (index := window.index_of(DATA)) is None or not step_s:
        return metrics
    # The quickest rank's wait is not the job's: it is the last to arrive that counts.
    saved = window.usual_s[index, ordinary].sum()
    if index + 1 < len(window.columns) and not (straggler and _is_chronic(straggler)):
        saved = max(saved, window.saving_s(window.seconds[index], index).sum())
    return metrics | {
        "data_share": metrics["data_s"] / step_s,
        "compute_share": in_batches / step_s,
        "data_cost_s": saved * _whole(window),
    }


def _is_chronic(straggler: Subject) -> bool:
    return straggler.metrics["held_share"] > 0.25


def _straggler(window: Measured) -> tuple[Subject | None, Seconds]:
    """And the delay of each step."""
    late, ordinary, step_s = window.late_s, window.ordinary, window.median_step_s
    none = None, np.zeros_like(window.step_s)
    if late.shape[1] == 1 or not step_s:
        return none
    # One step must stand out from the noise of so many ranks. Many steps together need not.
    noise = _noise(window)
    limit = max(_LATE_SHARE * step_s, noise * (math.sqrt(2 * math.log(late.shape[1])) + 1.2))
    marked = late > limit
    often = (late[ordinary] > _LATE_SHARE * step_s + noise * 0.5).mean(axis=0) > 0.5
    marked[:, often] = late[:, often] > _LATE_SHARE * step_s / 2
    marked &= ordinary[:, None]
    if window.loners.any():
        marked[:, ~window.loners] = False
    if not marked.any():
        return none

    blame = np.where(marked, late, 0).sum(axis=0)
    worst = int(blame.argmax())
    lead = np.where(marked, late, 0).max(axis=1)
    same = float(lead[marked[:, worst]].sum() / lead.sum())
    if same >= _SAME_RANK:
        marked[:, blame < blame[worst] / 2] = False
    steps, places = np.nonzero(marked)
    last = None if window.loners.any() else -1
    excess = window.seconds[:last, steps, places] - window.usual_s[:last, steps]
    totals = excess.sum(axis=1)
    causes = np.flatnonzero(totals >= min(totals.max() / 5, totals.max()))
    removed = np.zeros_like(late)
    removed[steps, places] = excess[causes].sum(axis=0)
    delays = window.saving_s(removed, int(causes[-1]))
    held: Mask = marked.max(axis=1)
    if window.meeting_after(int(causes[-1])) == len(window.columns) - 2:
        delays = np.maximum(delays - _hidden_wait(window, held, noise), 0)
    column = window.columns[int(totals.argmax())]
    if 0 < column.number < DATA:
        return none

    metrics = {
        "held_steps": held.sum(),
        "held_share": held.sum() / ordinary.sum(),
        "delay_s": delays.sum() / held.sum(),
        "delay_share": delays.sum() / window.step_s[ordinary].sum(),
        "same_rank_share": same,
        "held_ends": held[ordinary][[0, -1]].sum(),
        "delay_cost_s": delays.sum() * _whole(window),
    }
    culprits = sorted(set(places.tolist()), key=lambda place: -blame[place])
    step = int(window.grid.steps[delays.argmax()])
    # A chance delay of the same rank, far smaller than the rest, does not stretch its steps.
    telling = held & (delays * delays.sum() >= (delays * delays).sum() / FAINT)
    subject = _over(
        window, "straggler", metrics, telling, places=culprits, phase=column.name, step=step
    )
    return subject, delays


def _noise(window: Measured) -> float:
    """The standard deviation of a healthy rank's arrival."""
    arrival = window.arrival_s[window.ordinary]
    if arrival.shape[1] >= 8:
        return float(np.median(middle(arrival) - middle(arrival, 0.2))) / 0.84
    changes = np.abs(np.diff(middle(arrival)))
    return float(np.median(changes)) * 1.25 if len(changes) else 0.0


def _hidden_wait(window: Measured, held: Mask, noise: float) -> float:
    """How much of a delay the ranks would have spent waiting for each other in any case.

    The last phase has work as well as the wait, and the slowest rank at that work cannot be seen.
    How that work varies can: it is all the time of the rank that comes last.
    """
    work = window.seconds[-1].min(axis=1)[held]
    if len(work) < 8:
        return 0.0
    hidden = min(float(np.median(np.abs(np.diff(work)))) * 1.05, 2 * noise)
    ranks = len(window.grid.ranks)
    greatest = NormalDist().inv_cdf((ranks - 0.375) / (ranks + 0.25))  # of so many, by Blom
    return greatest * (math.hypot(noise, hidden) - noise)


def _stalls(window: Measured, *, all_ranks: bool) -> Iterator[Subject]:
    grid = window.grid
    for index, excess_s, phase, place, recurring in window.stalls:
        column = window.columns[phase]
        # A rank seen alone may only have been waiting for one that is out of view.
        if len(grid.ranks) == 1 and (all_ranks or column.number in (DATA, FORWARD, OPTIMIZER)):
            place = 0
        step = int(grid.steps[index])
        if phase < window.carried and column.place >= BATCH:
            step = int(grid.steps[index - 1]) if index else grid.step_before
        ranks = [] if place is None else [int(grid.ranks[place])]
        yield Subject(
            "stall",
            {"stall_s": excess_s, "recurring": float(recurring)},
            (step, step),
            int(grid.end_ns[index]) - int(float(window.step_s[index]) * SECOND),
            int(grid.end_ns[index]),
            rank=next(iter(ranks), None),
            ranks=ranks,
            phase=column.name,
            step=step,
        )


def _input(window: Measured) -> Subject | None:
    index = window.index_of(DATA)
    if index is None or index + 1 == len(window.columns) or len(window.grid.ranks) == 1:
        return None
    waits = window.seconds[index]
    means = waits[window.ordinary].mean(axis=0)
    worst, typical = int(means.argmax()), float(middle(means))
    removed = np.zeros_like(waits)
    removed[:, worst] = means[worst] - typical
    metrics = {
        "slowest_data_s": means[worst],
        "data_ratio": means[worst] / max(typical, 1e-6),
        "imbalance_cost_s": window.saving_s(removed, index).sum() * _whole(window),
    }
    return _over(window, "input", metrics, places=[worst], phase="DATA")


def _checkpoints(window: Measured, history: History) -> Iterator[Subject]:
    grid = window.grid
    elapsed_s = (grid.end_ns - grid.start_ns) / SECOND + history.since_checkpoint_s
    history.since_checkpoint_s = float(elapsed_s[-1])
    if "CHECKPOINT" not in grid.phases:
        return
    blocked = grid.seconds[grid.phases.index("CHECKPOINT")]
    saved: Mask = blocked.max(axis=1) > 0
    interval_s = float(elapsed_s[np.flatnonzero(saved)[-1]])
    history.since_checkpoint_s -= interval_s
    longest = float(blocked.max(axis=1).sum())
    metrics = {
        "checkpoints": float(saved.sum()),
        "checkpoint_s": longest,
        "checkpoint_share": longest / max(interval_s, longest),
    }
    yield _over(window, "checkpoint", metrics, saved, phase="CHECKPOINT")

    by_rank = blocked.sum(axis=0)
    if np.count_nonzero(by_rank) > 1:
        typical = float(middle(by_rank[by_rank > 0]))
        slow = by_rank > (typical + by_rank.max()) / 2
        skew_s = longest - float(np.where(slow, 0, blocked).max(axis=1).sum())
        metrics |= {
            "checkpoint_ratio": by_rank.max() / typical,
            "checkpoint_skew_s": skew_s,
            "checkpoint_skew_share": skew_s / max(interval_s, longest),
        }
        places = np.argsort(-by_rank)[: max(slow.sum(), 1)]
        yield _over(window, "checkpoint_skew", metrics, saved, places=places, phase="CHECKPOINT")


def _slowdown(window: Measured, delays: Seconds, history: History) -> Subject | None:
    clean = (window.step_s - delays)[window.ordinary]
    usual = window.usual_s[:, window.ordinary]

    def phases(count: int) -> dict[int, float]:
        numbers = (column.number for column in window.columns)
        return dict(zip(numbers, usual[:, :count].mean(axis=1).tolist(), strict=True))

    if history.baseline_s is None:
        if len(clean) < _BASELINE_STEPS:
            return None
        history.baseline_s = float(clean[:_BASELINE_STEPS].mean())
        history.baseline_phases = phases(_BASELINE_STEPS)
    baseline_s, mean_s, now = history.baseline_s, float(clean.mean()), phases(len(clean))
    if mean_s <= baseline_s or not baseline_s:
        if len(clean) >= _BASELINE_STEPS:
            history.baseline_s, history.baseline_phases = mean_s, now
        return None
    growth = {number: each - history.baseline_phases.get(number, 0) for number, each in now.items()}
    metrics = {
        "baseline_s": baseline_s,
        "slowdown_ratio": mean_s / baseline_s,
        "slowdown_cost_s": (mean_s - baseline_s) * len(window.step_s),
        "slowdown_data_share": min(max(growth.get(DATA, 0) / (mean_s - baseline_s), 0), 1),
    }
    phase = max(window.columns, key=lambda column: growth[column.number]).name
    return _over(window, "slowdown", metrics, phase=phase)
