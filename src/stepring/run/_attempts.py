"""Groups processes into attempts, and attempts into the uses of a run's name."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass, field
from functools import cached_property

from stepring.model import SECOND
from stepring.model.report import State
from stepring.run._endings import Ending, ending_of
from stepring.run._processes import Process

# In the description of a rank imported from a Flight Recorder dump. The job had "stopped", or
# was "moving"; or it had stopped and the dump is "partial", since it lacks the sends and receives.
DUMP = "stepring.dump"

_AT_ONCE_NS = SECOND // 10
_ABORT_NS = 10 * SECOND
_CLOCK_SKEW_NS = 30 * SECOND  # between hosts, an overlap this short is no proof of two lives


@dataclass(eq=False)
class Attempt:
    """One life of the job."""

    ranks: dict[int, Process] = field(default_factory=dict)
    superseded: bool = False

    @property
    def lead(self) -> Process:
        return self.ranks[min(self.ranks)]

    @property
    def first_ns(self) -> int:
        return min(process.first_ns for process in self.ranks.values())

    @property
    def last_ns(self) -> int:
        return max(process.last_ns for process in self.ranks.values())

    @property
    def running(self) -> bool:
        return not self.superseded and any(process.running for process in self.ranks.values())

    @cached_property
    def endings(self) -> list[Ending]:
        """Those that were not an ordinary finish, the cause first."""
        endings = [
            ending_of(process)
            for process in self.ranks.values()
            if self.superseded or not process.running
        ]
        untimely = [ending for ending in endings if ending.how != "finished"]
        untimely.sort(key=lambda ending: (ending.order_ns, ending.process.rank))
        cause = next((each for each in untimely if _may_have_caused(each, untimely[0])), None)
        return sorted(untimely, key=lambda ending: ending is not cause)

    @property
    def fault(self) -> Ending | None:
        if not self.endings or self.endings[0].how == "stopped":
            return None
        # Silence is a death only once something has followed from it.
        if not self.superseded and all(ending.silent for ending in self.endings):
            return None
        return self.endings[0]

    @property
    def state(self) -> State:
        if self.running:
            return "running"
        if self.fault is not None:
            return "failed"
        if not self.endings:
            return "failed" if any(p.command_failed for p in self.ranks.values()) else "finished"
        return "stopped" if self.endings[0].how == "stopped" else "unknown"


def _may_have_caused(death: Ending, first: Ending) -> bool:
    """Between hosts the order is known only so well, and a death makes its peers raise at once."""
    one, other = death.process, first.process
    if death.how == "aborted":  # which comes only when nothing has happened for longer than this
        return death.order_ns - first.order_ns < _ABORT_NS
    if (death.how, first.how) != ("killed", "exception") or one.clock == other.clock:
        return False
    error_ns = max(one.correction.error_ns, other.correction.error_ns)
    return death.order_ns - first.order_ns < min(error_ns, _AT_ONCE_NS)


@dataclass(eq=False)
class Use:
    """One job. A run directory holds several if its name was used again."""

    attempts: list[Attempt] = field(default_factory=list)
    others: list[Process] = field(default_factory=list)  # children and launchers

    @property
    def processes(self) -> list[Process]:
        return [p for attempt in self.attempts for p in attempt.ranks.values()] + self.others


def split_uses(processes: list[Process]) -> list[Use]:
    """`processes` are in order of start. There is always at least one use."""
    uses = [Use()]
    for attempt in _split_attempts([process for process in processes if process.is_rank]):
        if uses[-1].attempts and _is_another_job(uses[-1], attempt):
            uses.append(Use())
        uses[-1].attempts.append(attempt)
    for use in uses:
        for attempt in use.attempts[:-1]:
            attempt.superseded = True
            vars(attempt).pop("endings", None)

    use_of = {process.facts["process"]: use for use in uses for process in use.processes}
    starts = [use.attempts[0].first_ns for use in uses[1:]]
    for process in processes:
        if not process.is_rank:
            parent = process.facts["about"].get("stepring.parent", "")
            use = use_of.get(parent) or uses[bisect_right(starts, process.first_ns)]
            use.others.append(process)
    return uses


def _split_attempts(processes: list[Process]) -> list[Attempt]:
    attempts: list[Attempt] = []
    for process in processes:
        if not attempts:
            attempts.append(Attempt())
        elif process.rank in attempts[-1].ranks:
            attempts.append(Attempt(_take_early_starters(attempts[-1], process)))
        attempts[-1].ranks[process.rank] = process
    return attempts


def _take_early_starters(attempt: Attempt, newcomer: Process) -> dict[int, Process]:
    """Ranks that `attempt` never had, and that were the first of the next one to start."""
    over_at = attempt.ranks[newcomer.rank].alive_ns
    early = [
        rank
        for rank, process in attempt.ranks.items()
        if over_at < process.first_ns and newcomer.first_ns < process.alive_ns
    ]
    return {rank: attempt.ranks.pop(rank) for rank in early}


def _is_another_job(use: Use, attempt: Attempt) -> bool:
    before = use.attempts[-1]
    for rank, process in attempt.ranks.items():
        if (earlier := before.ranks.get(rank)) is not None:
            allowance = 0 if earlier.clock == process.clock else _CLOCK_SKEW_NS
            if earlier.alive_ns > process.first_ns + allowance:
                return True
    steps = (each.lead.first_step for each in use.attempts)
    first_step = next((step for step in steps if step is not None), None)
    step = attempt.lead.first_step
    return (
        before.state == "finished" and first_step is not None and step is not None
    ) and step <= first_step
