"""Sums up the numbers that were logged and are no work, such as the loss."""

import math
from collections.abc import Iterator, Sequence
from statistics import fmean

from stepring.model.report import Logged, Stretch
from stepring.run import WORK, Attempt, Process, Series, logged_by

_MOST_STRETCHES = 512


def job_readings(attempts: list[Attempt]) -> dict[str, Logged]:
    found: dict[str, dict[int, dict[Process, Series]]] = {}
    for number, attempt in enumerate(attempts, 1):
        for name, series in logged_by(rank for _, rank in sorted(attempt.ranks.items())).items():
            if name.removeprefix("validation_") not in WORK:
                found.setdefault(name, {})[number] = series
    names = sorted(found, key=lambda name: (name != "loss", name))
    return {name: _summed_up(found[name]) for name in names}


def _summed_up(by_attempt: dict[int, dict[Process, Series]]) -> Logged:
    lives = [list(each.values()) for each in by_attempt.values()]
    everyone = [series.whole for life in lives for series in life]
    nonfinite = (
        min(steps)
        for life in lives
        if (steps := [step for each in life if (step := each.first_nonfinite_step) is not None])
    )
    step = next(nonfinite, None)
    drawn = [
        each
        for number, life in zip(by_attempt, lives, strict=True)
        for each in _drawn(number, life)
    ]
    return Logged(
        first=_mean([each.first for each in lives[0]]),
        last=_mean([each.last for each in lives[-1]]),
        min=_finite(min(each.least for each in everyone)),
        max=_finite(max(each.most for each in everyone)),
        first_nonfinite_step=None if step is None else max(step, 0),
        series=fewer(drawn),
    )


def _drawn(attempt: int, life: list[Series]) -> Iterator[Stretch]:
    """The lowest rank's."""
    for part in life[0].parts():
        mean = part.total / part.finite if part.finite else math.nan
        figures = map(_finite, (mean, part.least, part.most))
        steps = max(part.first_step, 0), max(part.last_step, 0)
        yield Stretch(attempt, *steps, next(figures), next(figures), next(figures), part.nonfinite)


def fewer(stretches: Sequence[Stretch]) -> tuple[Stretch, ...]:
    """Joins neighbours until there are few enough. A joined one has its last part's attempt."""
    size = -(-len(stretches) // _MOST_STRETCHES)
    if size <= 1:
        return tuple(stretches)
    return tuple(_joined(stretches[at : at + size]) for at in range(0, len(stretches), size))


def _joined(parts: Sequence[Stretch]) -> Stretch:
    attempt = parts[-1].attempt
    return Stretch(
        attempt,
        next(each.first_step for each in parts if each.attempt == attempt),
        parts[-1].last_step,
        _mean([each.mean for each in parts if each.mean is not None]),
        min((each.min for each in parts if each.min is not None), default=None),
        max((each.max for each in parts if each.max is not None), default=None),
        sum(each.nonfinite for each in parts),
    )


def _mean(values: list[float]) -> float | None:
    if not values or not all(map(math.isfinite, values)):
        return None
    return values[0] if len(set(values)) == 1 else fmean(each / 4 for each in values) * 4


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
