"""Takes one attempt's windows through the detectors and the rules."""

import copy
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from stepring.diagnosis._claims import Claimer, Claims, Lead, merged
from stepring.diagnosis._facts import Fact, apply_rules
from stepring.diagnosis._findings import FindingBuilder, FindingSet
from stepring.diagnosis._parallelism import ReplayTotals
from stepring.diagnosis._stacks import with_stacks
from stepring.diagnosis._symptoms import reads_devices, with_readings, with_symptoms
from stepring.diagnosis._unattributed import with_samples
from stepring.diagnosis.causes import CAUSE_SIGNALS, Investigator
from stepring.diagnosis.detectors import DETECTORS, WINDOW, Detector, Present, Scope, Surroundings
from stepring.diagnosis.rules import RuleSet
from stepring.model import HOST_LOOP, SECOND
from stepring.model.report import Claim, Finding
from stepring.run import Attempt, Process, Samples, tell
from stepring.steps import (
    COMM,
    REPLAY_SIGNALS,
    FileCalls,
    Memory,
    ReplayedWindow,
    StepTable,
    SyncedWindow,
    Window,
    WindowReader,
    measure,
)

_FLUSH_NS = SECOND // 4
_DELIVERY_NS = 10 * SECOND

# Told of each window, or with None of the present state, and of the facts that hold there.
Observer = Callable[[Window | None, list[Fact]], None]


class Settings(NamedTuple):
    run_path: str
    rules: RuleSet
    samples: Samples
    whole_job: bool = True  # if not, only one node's ranks are in view
    live: bool = False  # a window counts only once it is over, and a silent sender is still alive
    threads: int = 1


class Activity(NamedTuple):
    """What a running rank is doing."""

    phase: str | None
    phase_age_s: float | None
    heard_age_s: float
    steps_per_s: float | None


@dataclass
class _History:
    """What one window leaves for the next."""

    detectors: list[Detector]
    investigator: Investigator
    findings: FindingSet = field(default_factory=FindingSet)
    memory: Memory = field(default_factory=Memory)
    replayed: ReplayTotals = field(default_factory=ReplayTotals)
    claimer: Claimer = field(default_factory=Claimer)
    claims: Claims = field(default_factory=dict)  # those that belong to no finding

    def branch(self) -> "_History":
        detectors, memory, claimer = copy.deepcopy((self.detectors, self.memory, self.claimer))
        investigator, findings = copy.copy(self.investigator), self.findings.copy()
        return _History(
            detectors, investigator, findings, memory, self.replayed, claimer, self.claims
        )


class AttemptDiagnosis:
    def __init__(self, settings: Settings, number: int, attempt: Attempt) -> None:
        rules = settings.rules
        wanted = {WINDOW, *(rule.scope for rule in rules.rules)}
        detectors = [each() for each in DETECTORS if wanted.intersection(each.scopes)]
        signals = [signal for each in detectors for signal in each.signals]
        self.communicates = _communicates(attempt)  # or the operations are not worth their cost
        signals += CAUSE_SIGNALS + REPLAY_SIGNALS * self.communicates
        self.reader = WindowReader(
            settings.run_path, number, rules.windowing, signals, self._runs, settings.threads
        )
        self.unseen: tuple[int, ...] = ()
        self.blind_spots: dict[tuple[Scope, ...], str | None] = {}
        self.device_time = False
        self.replayed = ReplayTotals()
        self.claims: list[Claim] = []
        self.unplayed: str | None = None  # why the latest window had no replay
        self.file_calls = FileCalls(settings.run_path)
        self._settings = settings
        self._number = number
        self._history = _History(detectors, Investigator(settings.samples))
        self._reads_devices = reads_devices(rules)
        self._superseded = False
        self._told: dict[Scope, list[int]] = {}  # when the present facts began
        self._at_rest: tuple[object, list[Finding]] | None = None

    def follow(self, attempt: Attempt) -> bool:
        """False if it must be analysed afresh: its ranks changed, or it was not over after all."""
        revived = self._at_rest is not None and self._at_rest[0] != _state(attempt)
        if (revived and not self._settings.live) or self.communicates != _communicates(attempt):
            return False
        return self.reader.follow(list(attempt.ranks.values()))

    def update(self, attempt: Attempt, attempts: int, observer: Observer | None) -> list[Finding]:
        reader, live = self.reader, self._settings.live
        self._superseded = attempt.superseded
        running = any(map(self._runs, reader.processes))
        state = _state(attempt)
        if not running and self._at_rest is not None and self._at_rest[0] == state:
            return self._at_rest[1]

        missing = tuple(sorted(set(range(attempt.lead.world_size or 0)) - attempt.ranks.keys()))
        reader.all_ranks = not missing
        self.unseen = missing if self._settings.whole_job else ()
        now_ns, first_ns = max(map(self._alive_ns, reader.processes)), attempt.first_ns
        self._history.investigator.advance(now_ns, running=running)
        for table in reader.closed(now_ns, more_ranks=bool(self.unseen)):
            self._analyse(table, self._history, observer)
            share = (int(table.end_ns[-1]) - first_ns) / max(now_ns - first_ns, 1)
            tell("Diagnosing", self._number - 1 + share, attempts)
        history, steps = self._history, reader.steps
        if not live and (unfinished := reader.unfinished()) is not None:
            history, steps = history.branch(), steps + len(unfinished.steps)
            self._analyse(unfinished, history, observer)

        self.replayed = history.replayed
        self.device_time = any(each.facts["device_steps"] for each in reader.processes)
        present, ongoing = self._watch(attempt, observer), running and not attempt.fault
        builders = [(FindingBuilder(fact, 0, 1), ongoing) for fact in present]
        builders += [
            (each, False)
            for each in history.findings.settled(steps)
            if not any(fact.rule.removes(each.worst.rule) for fact in present)
        ]
        findings = [
            each.describe(self._number, attempt.ranks, device_time=self.device_time, ongoing=lasts)
            for each, lasts in builders
        ]
        now = Present(attempt, reader, self._alive_ns, self._settings.samples)
        findings = [
            with_samples(with_stacks(finding, each.worst.subject, now), each.samples)
            for finding, (each, _) in zip(findings, builders, strict=True)
        ]
        self.claims = [each._replace(attempt=self._number) for each in history.claims.values()]
        self.claims += [
            claim._replace(attempt=self._number, finding=finding.id)
            for finding, (each, _) in zip(findings, builders, strict=True)
            for claim in each.claims.values()
        ]
        self._at_rest = None if running else (state, findings)
        return findings

    def activity(self) -> Iterator[tuple[int, Activity]]:
        reader = self.reader
        if not any(map(self._runs, reader.processes)):
            return
        phases = reader.phases()
        for process, at in zip(reader.processes, reader.native.positions(), strict=True):
            if self._runs(process):
                now_ns, begun = process.now_ns, at["moved_ns"] > 0
                # The rate falls towards 0 while a rank stands still.
                step_ns = max(at["step_ns"], (now_ns - at["moved_ns"] - _FLUSH_NS) / 2)
                activity = Activity(
                    phases[at["phase"]].name if begun else None,
                    _age(now_ns, at["entered_ns"] or at["moved_ns"]) if begun else None,
                    _age(now_ns, process.facts["last_ns"]),
                    SECOND / step_ns if at["step_ns"] else None,
                )
                yield process.rank, activity

    def _analyse(self, table: StepTable, history: _History, observer: Observer | None) -> None:
        if table.training != history.memory.training:
            history.memory = Memory(table.training)
        window = measure(table, history.memory)
        if isinstance(window, ReplayedWindow):
            history.replayed += ReplayTotals.of(window)
        self.unplayed = window.unplayed if isinstance(window, SyncedWindow) else None
        rules, samples = self._settings.rules, self._settings.samples
        ranks = {process.rank: process for process in self.reader.processes}
        subjects = [subject for each in history.detectors for subject in each.detect(window)]
        around = Surroundings(ranks, samples, self.file_calls)
        subjects += [one for each in history.detectors for one in each.examine(window, around)]
        if self._reads_devices:
            subjects = [with_readings(subject, samples, ranks) for subject in subjects]
        facts = [with_symptoms(fact, samples, ranks) for fact in apply_rules(rules, subjects)]
        history.investigator.enter(window)
        facts = [_explained(fact, window, history.investigator, ranks) for fact in facts]
        on_host = HOST_LOOP in ranks[int(table.ranks[0])].facts["single_events"]
        lead = Lead(window, gaps_productive=not on_host)
        facts = history.claimer.share_out(lead, facts)
        history.claims = merged(history.claims, lead.unfound())
        history.findings.add(facts, table.index, len(table.steps))
        self.blind_spots = {each.scopes: each.blind_spot(window) for each in history.detectors}
        if observer is not None:
            observer(window, [fact for fact in facts if fact.holds])

    def _watch(self, attempt: Attempt, observer: Observer | None) -> list[Fact]:
        present = Present(attempt, self.reader, self._alive_ns, self._settings.samples)
        subjects = [subject for each in self._history.detectors for subject in each.watch(present)]
        facts = [fact for fact in apply_rules(self._settings.rules, subjects) if fact.holds]
        explain = self._history.investigator.explain_hang
        facts = [fact._replace(explanation=explain(fact.subject, self.reader)) for fact in facts]
        for scope in dict.fromkeys(fact.subject.scope for fact in facts):
            alike = [fact for fact in facts if fact.subject.scope is scope]
            if (starts := [fact.subject.start_ns for fact in alike]) != self._told.get(scope):
                self._told[scope] = starts
                if observer is not None:
                    observer(None, alike)
        return facts

    def _runs(self, process: Process) -> bool:
        if self._superseded or process.facts["ended"]:
            return False
        return process.running or (self._settings.live and process.received)

    def _alive_ns(self, process: Process) -> int:
        """Up to when its journal is known to be complete."""
        if not self._runs(process):
            return process.alive_ns
        now_ns = process.now_ns + process.shift_ns
        if process.received:  # a sender has no heartbeat
            return max(process.alive_ns, now_ns - _DELIVERY_NS)
        if process.host != os.uname().nodename:
            return process.alive_ns
        # Only as far as the next heartbeat is due: the flusher itself may be what has stopped.
        return max(process.alive_ns, min(now_ns - _FLUSH_NS, process.alive_ns + 5 * SECOND))


def _explained(
    fact: Fact, window: Window, investigator: Investigator, ranks: dict[int, Process]
) -> Fact:
    symptoms = {each.kind: each.value for each in fact.symptoms}
    explanation = investigator.explain(window, fact.subject, fact.cost_s, symptoms, ranks)
    return fact._replace(explanation=explanation)


def _communicates(attempt: Attempt) -> bool:
    """Whether any rank has begun a COMM span."""
    facts = [process.facts for process in attempt.ranks.values()]
    return any(COMM in each["spans"] or COMM in each["last"]["open_spans"] for each in facts)


def _state(attempt: Attempt) -> object:
    return attempt.superseded, sum(each.facts["cursor"] for each in attempt.ranks.values())


def _age(now_ns: int, then_ns: int) -> float:
    return max(now_ns - then_ns, 0) / SECOND
