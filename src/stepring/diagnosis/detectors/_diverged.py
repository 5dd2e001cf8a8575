"""Finds a loss that is no longer finite, or that has blown up and stays there.

It goes by the summary of the reading `loss`, which covers folded steps too.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from stepring.diagnosis.detectors._detector import Detector, Present, Scope, Subject
from stepring.model import SECOND
from stepring.run import Part, Process, Series, logged_by

NONFINITE = Scope(
    "nonfinite",
    {
        "nonfinite_values": "How many of a rank's latest losses in a row were NaN or infinite",
        "nonfinite_steps": "The steps from the first of them to the latest",
        "nonfinite_s": "The time since the first",
        "cut_short": "1 if the attempt has failed or was stopped",
    },
    in_window=False,
)
BLOW_UP = Scope(
    "blow_up",
    {
        "loss_at_first": "The mean of the training's first losses",
        "loss_before": "The greatest loss in its best steps",
        "noise_share": "How far under that the least of those is",
        "high_values": "How many of the latest losses in a row were over twice `loss_before`",
        "high_s": "The time since the first of them",
        "loss_since": "The least of their last two thirds",
        "trend_ratio": "The mean of their last third, over that of the third before",
        "rise_share": "The steps that the rise took, over the steps before it",
    },
    in_window=False,
)

_FEWEST_VALUES = 10  # that show a level
_LEAST_RISE = 2
_FULL_RISE = 10


class Divergence(Detector):
    scopes = (NONFINITE, BLOW_UP)

    def watch(self, present: Present) -> Iterator[Subject]:
        attempt = present.attempt
        losses = logged_by(rank for _, rank in sorted(attempt.ranks.items())).get("loss", {})
        if broken := {process: each for process, each in losses.items() if each.streak}:
            yield _nonfinite(broken, len(losses), attempt.state in ("failed", "stopped"))
        if losses and (subject := _blow_up(*next(iter(losses.items())))):
            yield subject


def _nonfinite(broken: dict[Process, Series], ranks: int, cut_short: bool) -> Subject:
    process = max(broken, key=lambda each: broken[each].streak)
    series = broken[process]
    latest, step = series.whole, max(series.streak_step, 0)
    metrics = {
        "nonfinite_values": float(series.streak),
        "nonfinite_steps": float(max(latest.last_step - step + 1, 1)),
        "nonfinite_s": max(latest.last_ns - series.streak_ns, 0) / SECOND,
        "cut_short": float(cut_short),
    }
    named = sorted({each.rank for each in broken}) if len(broken) < ranks else []
    return Subject(
        NONFINITE,
        metrics,
        (step, max(latest.last_step, step)),
        series.streak_ns + process.shift_ns,
        max(latest.last_ns, series.streak_ns) + process.shift_ns,
        rank=named[0] if len(named) == 1 else None,
        ranks=named,
        step=step,
    )


def _blow_up(process: Process, series: Series) -> Subject | None:
    """If all the latest losses are far above those of the best steps."""
    since_ns = process.facts["metrics"]["training_ns"]
    parts = [each for each in series.parts() if each.finite and each.first_ns >= since_ns]
    levels = [each for each in _levels(parts) if each[1] > 0]
    if not levels or min(each.least for each in parts) < 0:  # a negative loss has no scale
        return None
    floors = list(accumulate((each.least for each in reversed(parts)), min))[::-1]
    least, before, end = min(levels, key=lambda each: each[1])
    start = next((i for i in range(end, len(parts)) if floors[i] > _LEAST_RISE * before), None)
    if start is None or (third := (len(parts) - start) // 3) == 0:
        return None
    high, latest = parts[start:], parts[-1]
    since = floors[len(parts) - 2 * third]
    left = next(i for i in range(start, 0, -1) if parts[i - 1].least <= 1.25 * before)
    risen = next(i for i, each in enumerate(floors) if each >= min(since / 2, _FULL_RISE * before))
    metrics = {
        "loss_at_first": _mean(parts[: levels[0][2]]),
        "loss_before": before,
        "noise_share": 1 - least / before,
        "loss_since": since,
        "rise_share": (max(risen, start) - left) / left,
        "trend_ratio": _mean(high[-third:]) / _mean(high[-2 * third : -third]),
        "high_values": float(sum(each.finite for each in high)),
        "high_s": max(latest.last_ns - high[0].first_ns, 0) / SECOND,
    }
    step = max(high[0].first_step, 0)
    return Subject(
        BLOW_UP,
        metrics,
        (step, max(latest.last_step, step)),
        high[0].first_ns + process.shift_ns,
        max(latest.last_ns, high[0].first_ns) + process.shift_ns,
        step=step,
    )


def _levels(parts: Sequence[Part]) -> Iterator[tuple[float, float, int]]:
    """The least and greatest loss of each run of enough values, and the place after it."""
    least, most, count = float("inf"), 0.0, 0
    for end, part in enumerate(parts, 1):
        least, most, count = min(least, part.least), max(most, part.most), count + part.finite
        if count >= _FEWEST_VALUES:
            yield least, most, end
            least, most, count = float("inf"), 0.0, 0


def _mean(parts: Sequence[Part]) -> float:
    return sum(each.total for each in parts) / sum(each.finite for each in parts)
