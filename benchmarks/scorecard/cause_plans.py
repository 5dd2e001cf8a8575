"""The real jobs of `--causes`: what is done to each, and the cause that its finding must have."""

import random
from dataclasses import dataclass, replace

STEPS = 200
WORK_S, REST_S = 0.008, 0.012  # of a step: computing, and asleep as if for a device


@dataclass(frozen=True)
class CausePlan:
    fault: str  # a method of cause_rank.Faults
    cause: str | None
    ranks: int
    shape: str  # once, every (few steps), lasting, turns (the ranks take them), hang or none
    seconds: float = 0.0  # that it takes each time, where that can be chosen
    everyone: bool = False
    host: str = ""  # what is so throughout, and no cause: busy, or throttled
    rank: int = 0
    first: int = 0
    phase: str = "FORWARD"

    @property
    def name(self) -> str:
        parts = self.fault, self.shape, f"{self.ranks}ranks", "all" * self.everyone, self.host
        return "-".join(filter(None, parts))

    @property
    def last(self) -> int:
        return self.first if self.shape in ("once", "hang") else STEPS - 1

    def strikes(self, rank: int, step: int) -> bool:
        if self.shape == "none" or not self.first <= step <= self.last:
            return False
        if self.shape == "turns":
            return rank == step % self.ranks
        due = self.shape != "every" or (step - self.first) % 9 == 0
        return due and (self.everyone or rank == self.rank)


_PLANS = [
    *(CausePlan("collect", "gc", ranks, "once", 0.3) for ranks in (1, 2)),
    *(CausePlan("collect", "gc", ranks, "lasting", 0.015) for ranks in (1, 2)),
    CausePlan("collect", "gc", 2, "turns", 0.015),
    CausePlan("collect", "gc", 1, "every", 0.15),
    *(CausePlan("recompile", "compile", ranks, "once") for ranks in (1, 2)),
    CausePlan("recompile", "compile", 2, "once", everyone=True),
    *(CausePlan("retrace", "compile", ranks, "once") for ranks in (1, 2)),
    *(CausePlan("rivals", "cpu_contention", ranks, "lasting") for ranks in (1, 2)),
    CausePlan("rivals", "cpu_contention", 2, "lasting", everyone=True),
    *(CausePlan("quota", "cpu_quota", ranks, "lasting") for ranks in (1, 2)),
    *(CausePlan("write", "io", ranks, "once", 1.5) for ranks in (1, 2)),
    *(CausePlan("write", "io", ranks, "lasting", 0.02) for ranks in (1, 2)),
    CausePlan("sleep", None, 1, "once", 0.4),
    CausePlan("sleep", None, 2, "lasting", 0.015),
    CausePlan("sleep", None, 2, "hang", 6),
    CausePlan("sleep", None, 2, "once", 0.4, host="busy"),
    CausePlan("sleep", None, 1, "lasting", 0.02, host="busy"),
    CausePlan("sleep", None, 1, "once", 0.6, host="throttled"),
    CausePlan("compute", None, 2, "once", 0.4),
    *(CausePlan("compute", None, ranks, "lasting", 0.012) for ranks in (1, 2)),
    CausePlan("compute", None, 1, "once", 0.3, host="busy"),
    CausePlan("compute", None, 2, "lasting", 0.012, host="busy"),
]


def cause_plans(seed: int) -> list[CausePlan]:
    """The seed draws the culprit, the step, the phase and the size."""
    draw = random.Random(seed)
    return [
        replace(
            plan,
            rank=draw.randrange(plan.ranks),
            first=draw.randrange(80, 110),
            phase=draw.choice(("FORWARD", "OPTIMIZER")),
            seconds=plan.seconds * draw.uniform(1, 1.5),
        )
        for plan in _PLANS
    ]
