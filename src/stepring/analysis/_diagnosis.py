"""Says why a job is slow or stuck, from as much of it as has been written. docs/findings.md."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable
from typing import Any, NamedTuple

from stepring import _core
from stepring._words import counted, ranges
from stepring.analysis._attempts import Attempt, Use
from stepring.analysis._clocks import clock_notes
from stepring.analysis._facts import Fact, apply_rules
from stepring.analysis._findings import Finding, Findings
from stepring.analysis._follower import reading_journal
from stepring.analysis._hangs import find_hang
from stepring.analysis._measures import Measured, measure
from stepring.analysis._processes import SECOND, Process
from stepring.analysis._progress import tell
from stepring.analysis._rules import RuleSet
from stepring.analysis._samples import Samples
from stepring.analysis._subjects import History, each_rank, subjects_of
from stepring.analysis._symptoms import reads_devices, with_readings, with_symptoms
from stepring.analysis._windows import BATCH, DATA, Grid, Windows

MOST_FINDINGS = 100
_MOST_RANKS = 1 << 17
_FLUSH_NS = SECOND // 4
_DELIVERY_NS = 10 * SECOND

# Told of each window, or with None of a hang, and of the facts that hold there.
Observer = Callable[[Measured | None, list[Fact]], None]


class Diagnosed(NamedTuple):
    findings: list[dict[str, Any]]
    summary: dict[str, Any]
    activity: dict[int, dict[str, Any]]  # by running rank: what it is doing now


class Diagnosis:
    """For one thread at a time. Without `whole_job`, it is given only one node's ranks."""

    def __init__(
        self,
        run_path: str,
        rules: RuleSet,
        *,
        whole_job: bool = True,
        on_window: Observer | None = None,
        observe_unfinished: bool = False,
    ) -> None:
        self.run_path = run_path
        self.rules = rules
        self.whole_job = whole_job
        self.on_window = on_window
        self.observe_unfinished = observe_unfinished
        self.live = False
        self.samples = Samples(run_path)
        self.reads_devices = reads_devices(rules)
        self._attempts: list[_Case] = []

    def update(self, use: Use, *, live: bool = False) -> Diagnosed:
        """With `live`, a window counts only once it is over, and a silent sender is still alive."""
        self.live = live
        del self._attempts[len(use.attempts) :]
        findings = []
        with reading_journal():
            for index, attempt in enumerate(use.attempts):
                if index == len(self._attempts) or not self._attempts[index].follow(attempt):
                    self._attempts[index : index + 1] = [_Case(self, index + 1)]
                    self._attempts[index].follow(attempt)
                findings += self._attempts[index].update(attempt, len(use.attempts))

        latest = max((each["attempt"] for each in findings), default=0)
        findings = [f for f in findings if f["type"] != "compute_bound" or f["attempt"] == latest]
        findings.sort(key=lambda f: (not f["ongoing"], f["type"] != "hang", -f["cost_s"]))
        summary = self._summary(use, findings)
        activity = self._attempts[-1].activity() if self._attempts else {}
        return Diagnosed(findings[:MOST_FINDINGS], summary, activity)

    def _summary(self, use: Use, findings: list[dict[str, Any]]) -> dict[str, Any]:
        cases = self._attempts
        absent = {
            "late": sorted({rank for each in cases for rank in each.windows.late}),
            "dead": sorted({rank for each in cases for rank in each.windows.dead}),
            "unseen": cases[-1].unseen if cases else [],
        }
        reasons = {
            "late": "Some windows were analysed without {}, whose steps came too late.",
            "dead": "The last steps were analysed without {}, which had ended.",
            "unseen": "Nothing has been seen of {}.",
        }
        notes = [
            reasons[kind].format(f"rank{'s' * (len(ranks) > 1)} {ranges(ranks)[:200]}")
            for kind, ranks in absent.items()
            if ranks
        ]
        blind = cases[-1].blindness if cases else None
        if blind and not any(each["type"] == "straggler" for each in findings):
            notes.insert(0, blind)
        if spoilt := sum(each.windows.spoilt_steps for each in cases):
            notes.append(f"Lost events kept {counted(spoilt, 'step')} out of the analysis.")
        replaced = (each for a in use.attempts for p in a.ranks.values() for each in p.replaced)
        if any(each.first_step is not None for each in replaced):
            notes.append("Steps before a rank's exec are in the totals, but were not analysed.")
        notes += clock_notes(use)
        if left_out := findings[MOST_FINDINGS:]:
            notes.append(f"{counted(len(left_out), 'cheaper finding')} are left out.")
        return {
            "windows": sum(each.windows.count for each in cases),
            "steps": sum(each.windows.steps for each in cases),
            **{f"{kind}_ranks": ranks for kind, ranks in absent.items()},
            "device_time": any(each.device_time for each in cases),
            "notes": notes,
        }


class _Case:
    """The diagnosis of one attempt."""

    def __init__(self, diagnosis: Diagnosis, number: int) -> None:
        self.windows = Windows(diagnosis.run_path, number, diagnosis.rules.windowing, self._running)
        self.unseen: list[int] = []
        self.blindness: str | None = None
        self.device_time = False
        self._diagnosis = diagnosis
        self._number = number
        self._history = History()
        self._findings = Findings()
        self._superseded = False
        self._all_ranks = True
        self._told_hang_ns: int | None = None
        self._at_rest: tuple[object, list[dict[str, Any]]] | None = None

    def follow(self, attempt: Attempt) -> bool:
        """False if it must be analysed afresh: its ranks changed, or it was not over after all."""
        revived = self._at_rest is not None and self._at_rest[0] != _state(attempt)
        if revived and not self._diagnosis.live:
            return False
        return self.windows.follow(list(attempt.ranks.values()))

    def update(self, attempt: Attempt, attempts: int) -> list[dict[str, Any]]:
        diagnosis, windows = self._diagnosis, self.windows
        self._superseded = attempt.superseded
        running = any(map(self._running, windows.processes))
        state = _state(attempt)
        if not running and self._at_rest is not None and self._at_rest[0] == state:
            return copy.deepcopy(self._at_rest[1])

        missing = sorted(set(range(_world_size(attempt))) - attempt.ranks.keys())
        self._all_ranks = not missing
        self.unseen = missing if diagnosis.whole_job else []
        now_ns = max(map(self._alive_ns, windows.processes))
        first_ns = attempt.first_ns
        for grid in windows.closed(now_ns, more_ranks=bool(self.unseen)):
            self._analyse(grid, self._history, self._findings, diagnosis.on_window)
            share = (int(grid.end_ns[-1]) - first_ns) / max(now_ns - first_ns, 1)
            tell("Diagnosing", self._number - 1 + share, attempts)
        findings, steps = self._findings, windows.steps
        if not diagnosis.live and (open_grid := windows.unfinished()) is not None:
            findings, steps = findings.copy(), steps + len(open_grid.steps)
            observer = diagnosis.on_window if diagnosis.observe_unfinished else None
            self._analyse(open_grid, copy.deepcopy(self._history), findings, observer)

        self.device_time = any(each.facts["device_steps"] for each in windows.processes)
        hangs = self._hangs(attempt)
        described = [
            Finding(fact, 0, 1).describe(self._number, attempt.ranks, device_time=False)
            | {"ongoing": running and not attempt.fault}
            for fact in hangs
        ]
        described += [
            finding.describe(self._number, attempt.ranks, device_time=self.device_time)
            for finding in findings.settled(steps)
            if not any(fact.rule.removes(finding.worst.rule) for fact in hangs)
        ]
        self._at_rest = None if running else (state, copy.deepcopy(described))
        return described

    def activity(self) -> dict[int, dict[str, Any]]:
        windows = self.windows
        if not any(map(self._running, windows.processes)):
            return {}
        columns = windows.columns()
        rows = {}
        for process, at in zip(windows.processes, windows.cohort.positions(), strict=True):
            if self._running(process):
                own_ns = process.now_ns
                begun = at["moved_ns"] > 0
                rows[process.rank] = {
                    "phase": columns[at["phase"]].name if begun else None,
                    "phase_age_s": _age(own_ns, at["entered_ns"] or at["moved_ns"])
                    if begun
                    else None,
                    "heard_age_s": _age(own_ns, process.facts["last_ns"]),
                    "steps_per_s": self._rate(at, own_ns),
                }
        return rows

    def _rate(self, at: _core.Position, now_ns: int) -> float | None:
        """It falls towards 0 while a rank stands still."""
        if not at["pace_ns"]:
            return None
        return SECOND / max(at["pace_ns"], (now_ns - at["moved_ns"] - _FLUSH_NS) / 2)

    def _analyse(
        self, grid: Grid, history: History, findings: Findings, observer: Observer | None
    ) -> None:
        window = measure(grid, history.usual_steps)
        rules, samples = self._diagnosis.rules, self._diagnosis.samples
        ranks = {process.rank: process for process in self.windows.processes}
        subjects = subjects_of(window, history, all_ranks=self._all_ranks)
        if any(rule.scope == "rank" for rule in rules.rules):
            subjects += each_rank(window)
        if self._diagnosis.reads_devices:
            subjects = [with_readings(subject, samples, ranks) for subject in subjects]
        facts = [with_symptoms(fact, samples, ranks) for fact in apply_rules(rules, subjects)]
        findings.add(facts, grid.index, len(grid.steps))
        self.blindness = _blindness(grid)
        if observer is not None:
            observer(window, [fact for fact in facts if fact.holds])

    def _hangs(self, attempt: Attempt) -> list[Fact]:
        hang = find_hang(attempt, self.windows, self._alive_ns, all_ranks=self._all_ranks)
        facts = apply_rules(self._diagnosis.rules, [hang]) if hang else []
        facts = [fact for fact in facts if fact.holds]
        observer = self._diagnosis.on_window
        if hang and facts and hang.start_ns != self._told_hang_ns:
            self._told_hang_ns = hang.start_ns
            if observer is not None and self._diagnosis.live:
                observer(None, facts)
        return facts

    def _running(self, process: Process) -> bool:
        if self._superseded or process.facts["ended"]:
            return False
        return process.running or (self._diagnosis.live and process.received)

    def _alive_ns(self, process: Process) -> int:
        """Up to when its journal is known to be complete."""
        if not self._running(process):
            return process.alive_ns
        now_ns = process.now_ns + process.shift_ns
        if process.received:  # a sender has no heartbeat
            return max(process.alive_ns, now_ns - _DELIVERY_NS)
        if process.host != os.uname().nodename:
            return process.alive_ns
        # Only as far as the next heartbeat is due: the flusher itself may be what has stopped.
        return max(process.alive_ns, min(now_ns - _FLUSH_NS, process.alive_ns + 5 * SECOND))


def _state(attempt: Attempt) -> object:
    return attempt.superseded, sum(each.facts["cursor"] for each in attempt.ranks.values())


def _age(now_ns: int, then_ns: int) -> float:
    return max(now_ns - then_ns, 0) / SECOND


def _world_size(attempt: Attempt) -> int:
    text = attempt.lead.facts["about"].get("stepring.world_size", "")
    return min(int(text[:10]), _MOST_RANKS) if text.isascii() and text.isdigit() else 0


def _blindness(grid: Grid) -> str | None:
    """What the spans that exist cannot show."""
    if len(grid.ranks) == 1 or any(c.place >= BATCH and c.name != "BATCH" for c in grid.columns):
        return None
    where = " inside a batch" if any(column.number == DATA for column in grid.columns) else ""
    return (
        f"A straggler{where} cannot be told from batch times alone, since its peers wait for it"
        " there. Add FORWARD and BACKWARD spans."
    )
