"""What a benchmark times, and the gates that it is held to."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Work:
    """`loop(count)` does `count` operations. The loop's own cost is part of theirs."""

    name: str
    loop: Callable[[int], object]
    count: int

    def time_one(self):
        """Run the loop, and return the nanoseconds for one operation."""
        start = time.perf_counter_ns()
        self.loop(self.count)
        return (time.perf_counter_ns() - start) / self.count


@dataclass(frozen=True)
class Gate:
    """The cost may be at most `limit` times the yardstick's. With none, it is only shown."""

    yardstick: Work
    limit: float = math.inf


@dataclass(frozen=True)
class Verdict:
    """Nanoseconds an operation, round by round. Noise only adds, so the best round counts."""

    name: str
    gate: Gate
    costs: list[float]
    yardstick_costs: list[float]
    baseline_costs: list[float]

    @property
    def cost(self):
        return min(self.costs) - min(self.baseline_costs)

    @property
    def ratio(self):
        return self.cost / min(self.yardstick_costs)

    @property
    def median_ratio(self):
        """Far from `ratio`, it shows a busy machine."""
        rounds = zip(self.costs, self.baseline_costs, self.yardstick_costs, strict=True)
        return statistics.median((cost - base) / yardstick for cost, base, yardstick in rounds)

    @property
    def met(self):
        return self.ratio <= self.gate.limit


def table(verdicts):
    """The lines of a table with a row for each verdict."""
    rows = [("call", "cost ns", "yardstick", "its ns", "ratio", "median", "gate", "")]
    rows += [
        (
            verdict.name,
            f"{verdict.cost:,.1f}",
            verdict.gate.yardstick.name,
            f"{min(verdict.yardstick_costs):,.1f}",
            *map(_multiple, (verdict.ratio, verdict.median_ratio, verdict.gate.limit)),
            "ok" if verdict.met else "MISSED",
        )
        for verdict in verdicts
    ]
    return aligned(rows, "<><>>>><")


def best_costs(timers, clock_call, rounds):
    """Run the timers in turn, and give the nanoseconds of a clock read and of each's best round.

    A timer gives the nanoseconds of one operation. Short rounds are the likelier to meet no noise.
    """
    clock = replace(clock_call, count=20_000)
    times = [[timer() for timer in (clock.time_one, *timers.values())] for _ in range(rounds)]
    return [*map(min, zip(*times, strict=True))]


def added_costs(title, timers, clock_call, rounds):
    return added_table(title, timers, *best_costs(timers, clock_call, rounds))


def added_table(title, timers, read_ns, *best):
    """What each timer adds to the first."""
    rows = [("", "µs", "adds µs", "adds clock reads")]
    for name, each in zip(timers, best, strict=True):
        added = each - best[0]
        rows.append((name, f"{each / 1e3:.1f}", f"{added / 1e3:+.1f}", f"{added / read_ns:+,.0f}"))
    return [f"{title}, at best; a clock read is {read_ns:.0f} ns:", *aligned(rows, "<>>>")]


def aligned(rows, sides):
    """Rows of text as lines. `sides` has a < or a > for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    layout = "  ".join(f"{{:{side}{width}}}" for side, width in zip(sides, widths, strict=True))
    return [layout.format(*row).rstrip() for row in rows]


def _multiple(ratio):
    if ratio == math.inf:
        return "-"
    return f"1/{1 / ratio:.0f}" if 0 < ratio < 0.05 else f"{ratio:.2f}"
