"""Tells whether an attempt has stopped moving, or had when it died, and which rank is behind."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, NamedTuple

from stepring.diagnosis.detectors._chain import Chain, follow_chain
from stepring.diagnosis.detectors._detector import Detector, Present, Scope, Subject
from stepring.diagnosis.detectors._latest_calls import PAIRED, LatestCalls
from stepring.model import SECOND
from stepring.run import DUMP, Attempt, Ending, Process, ending_of
from stepring.steps import BATCH, COMM, DATA, Phase, WindowReader

if TYPE_CHECKING:
    from stepring._core import Position

    Positions = dict[Process, Position]

HANG = Scope(
    "hang",
    {
        "hang_s": "How long the job has made no progress",
        "limit_s": "The limit learned for the least advanced rank's phase",
        "waiting_ranks": "Ranks that are further on, or wait in a collective",
        "absent_ranks": "Ranks that the collectives show to be at fault",
        "mismatched": "1 if ranks entered different collectives",
        "stepless": "1 if the record has no step, as in Flight Recorder dumps",
        "doubtful": "1 if the collectives leave room for another culprit",
    },
    in_window=False,
)
SHORTEST_HANG_S = 3.0  # the least `limit_s`

_LEAST_APART_S = 60.0  # outside a step, where all sorts of work is done now and then
_UNLEARNED_S = 600.0
_STEPS = 10  # no limit is shorter than this many steps
_MARGIN = 3  # over the longest silence that the phase is known to have
_LEARNING_STEPS = 2
_LONG_WORK = ("CHECKPOINT", "VALIDATION")


@dataclass(frozen=True)
class CollectiveHang(Subject):
    words: str = ""  # who waits in what


class Standing(NamedTuple):
    """Where a rank is, and for how long it may be silent there."""

    place: Literal["batch", "data", "elsewhere"]
    moved_ns: int
    steps: tuple[int, int]  # the last that it completed, and how many
    training_over: bool
    limit_s: float


def standings(reader: WindowReader) -> dict[int, Standing]:
    """By rank."""
    phases, found = reader.phases(), {}
    for process, at in zip(reader.processes, reader.native.positions(), strict=True):
        phase = phases[at["phase"]]
        found[process.rank] = Standing(
            "batch" if phase.place >= BATCH else "data" if phase.number == DATA else "elsewhere",
            at["moved_ns"],
            (at["key"], at["completed"]),
            at["training_over"],
            _limit(reader, phases, at),
        )
    return found


class Hang(Detector):
    scopes = (HANG,)

    def watch(self, present: Present) -> Iterable[Subject]:
        aborted = any(each.how == "aborted" for each in present.attempt.endings)
        for subject in self._find(present):
            if aborted:  # on evidence from outside the record, such as other nodes' ranks
                limit_s = min(subject.metrics["limit_s"], subject.metrics["hang_s"])
                subject.metrics["limit_s"] = limit_s
            yield subject

    def _find(self, present: Present) -> Iterable[Subject]:
        positions = standstill_positions(present.attempt, present.reader)
        if idle := _sitting_out(positions, present.reader.phases()):
            return filter(None, [_without(idle, present, positions)])
        if not present.reader.follows(COMM) or not _at_a_standstill(present, positions):
            return filter(None, [_by_progress(present, positions)])
        latest = LatestCalls(present.reader, positions)
        if chain := follow_chain(latest):
            find = _in_dumps if latest.from_dumps else _by_collectives
            return filter(None, [find(present, positions, chain)])
        subject = _by_progress(present, positions)
        if subject and any(call.op in PAIRED for call in latest.calls):
            # A pipeline's stages are rightly at different places, so the last says nothing.
            metrics = subject.metrics | {"waiting_ranks": 0}
            subject = replace(subject, metrics=metrics, rank=None, ranks=sorted(latest.seen))
        return filter(None, [subject])


def _sitting_out(positions: Positions, phases: list[Phase]) -> list[Process]:
    """The ranks whose input has run out, while others have gone on in the same epoch."""
    front = max(positions.values(), key=lambda at: at["key"])
    return [
        process
        for process, at in positions.items()
        if at["at_edge"]
        and front["edge_key"] <= at["key"] < front["key"]
        and phases[at["phase"]].place < BATCH
        and at["phase"] != DATA
        and at["completed"]
        and not _has_finished(process)
    ]


def _without(idle: list[Process], present: Present, positions: Positions) -> Subject | None:
    """They wait, so only the others can hang. Their collectives do not match up by step."""
    front = max(positions.values(), key=lambda at: at["key"])
    ahead: Positions = {p: {**positions[p], "key": front["key"] + 1} for p in idle}
    subject = _by_progress(present, positions | ahead)
    if subject is None or subject.phase == "DATA":
        return subject
    # Anywhere else, the others may be waiting for one of these.
    metrics = subject.metrics | {"waiting_ranks": 0}
    return replace(subject, metrics=metrics, rank=None, ranks=sorted(p.rank for p in positions))


def _at_a_standstill(present: Present, positions: Positions) -> bool:
    """Or the calls are not worth reading."""
    if dumped := present.attempt.lead.facts["about"].get(DUMP):
        return dumped != "moving"
    return any(
        at["moved_ns"] and _silence_ns(present, p, at) >= SECOND and not _has_finished(p)
        for p, at in positions.items()
    )


def _has_finished(process: Process) -> bool:
    return process.facts["ended"] and ending_of(process).how == "finished"


def _silence_ns(present: Present, process: Process, at: Position) -> int:
    """On its own clock, since hosts' may differ."""
    return (at["until_ns"] or present.alive_ns(process) - process.shift_ns) - at["moved_ns"]


def _in_dumps(present: Present, positions: Positions, chain: Chain) -> Subject:
    """A dump is asked for when a job has stopped, so an absent rank needs no limit."""
    hang_ns, since_ns = min(
        (_silence_ns(present, process, at), at["moved_ns"] + process.shift_ns)
        for process, at in positions.items()
        if process.rank in chain.waiting or process.rank in chain.ends
    )
    whole = present.attempt.lead.facts["about"][DUMP] == "stopped"
    chain = chain._replace(sure=chain.sure and whole and hang_ns >= SHORTEST_HANG_S * SECOND)
    limit_s = 0 if chain.named or chain.mismatch else SHORTEST_HANG_S
    return _subject(chain, since_ns, max(hang_ns, 0), limit_s, None, -1)


def _by_collectives(present: Present, positions: Positions, chain: Chain) -> Subject | None:
    attempt, reader = present.attempt, present.reader
    phases = reader.phases()
    silences = {process: _silence_ns(present, process, at) for process, at in positions.items()}
    ends = [process for process in positions if process.rank in chain.ends]
    absent = chain.named and not chain.mismatch
    held = chain.waiting if absent else chain.waiting | chain.ends
    waiting = [p for p in positions if p.rank in held and not _has_finished(p)]
    if not waiting:
        return None
    # Whoever has left early, or is no longer heard of, is not silent for it: those who wait hang.
    silent = [p for p in ends if not _has_finished(p) and (p.running or p.facts["ended"])]
    longest = max(waiting, key=silences.__getitem__)
    timed = min([longest, *silent], key=silences.__getitem__)
    hang_ns = silences[timed]
    first = next((each for each in attempt.endings[:1] if not each.silent), None)
    if first is not None:
        hang_ns = min(hang_ns, silences[first.process])
    if hang_ns <= 0:
        return None

    blamed = chain.named or chain.mismatch

    def limit_of(processes: list[Process]) -> float:
        places = {positions[each]["phase"]: positions[each] for each in processes}
        limits = (_limit(reader, phases, at, awaited=blamed) for at in places.values())
        return max(limits, default=0)

    saving = [p for p in waiting if phases[positions[p]["phase"]].name in _LONG_WORK]
    busy = [process for process in ends if not _has_finished(process)]
    limit_s = limit_of([*(busy or waiting), *saving])
    if not ends or not (reader.all_ranks or blamed):
        limit_s = max(limit_s, _UNLEARNED_S)  # a rank that is out of view may be at long work
    if first is not None and first.process in waiting and _timed_out(first, hang_ns):
        limit_s = min(limit_s, hang_ns / SECOND)

    at = positions[min(ends, key=lambda process: process.rank) if ends else longest]
    step = at["step"] if at["step"] >= 0 else max(each["step"] for each in positions.values())
    since_ns = positions[timed]["moved_ns"] + timed.shift_ns
    phase = phases[at["phase"]].name if ends else None
    return _subject(chain, since_ns, hang_ns, limit_s, phase, step)


def _timed_out(ending: Ending, waited_ns: int) -> bool:
    """Whether a rank that raised in a collective gave up on it, and was not cut off by a crash."""
    if (error := ending.exception) is None:
        return False
    says_so = re.search(r"timed? ?out", f"{error.type} {error.message}", re.IGNORECASE)
    return says_so is not None and waited_ns >= SECOND


def _subject(
    chain: Chain, since_ns: int, hang_ns: int, limit_s: float, phase: str | None, step: int
) -> Subject:
    metrics = {
        "hang_s": hang_ns / SECOND,
        "limit_s": limit_s,
        "waiting_ranks": len(chain.waiting),
        "absent_ranks": len(chain.ends) * chain.named,
        "mismatched": chain.mismatch,
        "stepless": step < 0 or phase is None,
        "doubtful": not (chain.named and chain.sure),
    }
    return CollectiveHang(
        HANG,
        {name: float(value) for name, value in metrics.items()},
        (step, step),
        since_ns,
        since_ns + hang_ns,
        rank=min(chain.ends) if chain.named else None,
        ranks=sorted(chain.ends),
        phase=phase,
        step=step if step >= 0 else None,
        words=chain.words,
    )


def _by_progress(present: Present, positions: Positions) -> Subject | None:
    attempt, reader = present.attempt, present.reader
    all_ranks = reader.all_ranks
    phases = reader.phases()
    # A process that runs no batches, such as an evaluator, holds nobody up once others have.
    begun = any(at["completed"] for at in positions.values())
    ranks = [
        (p, at) for p, at in positions.items() if at["step"] >= 0 or (at["moved_ns"] and not begun)
    ]
    if not any(at["step"] >= 0 for _, at in ranks):
        return None
    untimely = {ending.process for ending in attempt.endings}
    finished = {
        process
        for process, at in ranks
        if process.facts["ended"] and process not in untimely and phases[at["phase"]].place < BATCH
    }
    stuck = [(p, at) for p, at in ranks if p not in finished and not at["training_over"]]
    if not stuck:
        return None
    progress = {process: _progress(at, phases) for process, at in ranks}
    least = min(progress.values())
    behind = [(p, at) for p, at in ranks if progress[p] == least]
    ahead = [(p, at) for p, at in stuck if progress[p] > least]
    left_early = all(p in finished or at["training_over"] for p, at in behind)
    if left_early and not any(phases[at["phase"]].place >= BATCH for _, at in ahead):
        return None

    # Whoever has left early is not silent for it: it is those who wait that hang.
    silent = ahead if left_early else [(p, at) for p, at in behind if p not in finished]
    since_ns = max(at["moved_ns"] + process.shift_ns for process, at in silent)

    def silence_ns(process: Process) -> int:
        return _silence_ns(present, process, positions[process])

    hang_ns = min(silence_ns(process) for process, _ in silent)
    if not any(process.facts["ended"] or process.running for process, _ in silent):
        hang_ns = max([hang_ns, *(silence_ns(process) for process, _ in ahead)])  # no word since
    for ending in attempt.endings[:1]:
        if not ending.silent:
            hang_ns = min(hang_ns, silence_ns(ending.process))
    if hang_ns <= 0:
        return None

    limit_s = max(_limit(reader, phases, at) for at in _one_of_each_phase(silent))
    # Between batches the order of spans is not known, so the odd ones out are taken to be behind.
    groups = Counter(at["phase"] for _, at in behind).most_common()
    if len(groups) > 1 and groups[-1][1] < groups[-2][1]:
        ahead += [(p, at) for p, at in behind if at["phase"] != groups[-1][0]]
        behind = [(p, at) for p, at in behind if at["phase"] == groups[-1][0]]
    if not ahead and not all_ranks:
        limit_s = max(limit_s, _UNLEARNED_S)
    named = bool(ahead) or (len(positions) == 1 and all_ranks)
    process, at = min(behind, key=lambda each: each[0].rank)
    step = at["step"] if at["step"] >= 0 else max(each["step"] for _, each in ranks)
    return Subject(
        HANG,
        {"hang_s": hang_ns / SECOND, "limit_s": limit_s, "waiting_ranks": len(ahead)},
        (step, step),
        since_ns,
        since_ns + hang_ns,
        rank=process.rank if named else None,
        ranks=sorted(each.rank for each, _ in behind),
        phase=phases[at["phase"]].name,
        step=step,
    )


def _one_of_each_phase(ranks: list[tuple[Process, Position]]) -> list[Position]:
    return list({at["phase"]: at for _, at in ranks}.values())


def standstill_positions(attempt: Attempt, reader: WindowReader) -> Positions:
    """Once a rank has given up, the one that it waited for may wake and move on, too late."""
    latest = dict(zip(reader.processes, reader.native.positions(), strict=True))
    if not attempt.endings:
        return latest
    first = attempt.endings[0].process
    earlier = dict(zip(reader.processes, reader.native.positions(in_pause=True), strict=True))
    return earlier | {first: latest[first]}


def _progress(at: Position, phases: list[Phase]) -> tuple[int, float, float]:
    phase, reached = phases[at["phase"]], phases[at["reached"]]
    if phase.place < DATA and phase.number > 0:  # others may be waiting for it outside any span
        return at["key"], -1, 0
    if reached.place == phase.place >= BATCH and reached.number > phase.number:
        return at["key"], phase.place, reached.number + 0.5
    return at["key"], phase.place, phase.number


def _limit(
    reader: WindowReader, phases: list[Phase], at: Position, *, awaited: bool = False
) -> float:
    """`awaited` says that others are seen to wait for it in a collective."""
    phase = phases[at["phase"]]
    longest, second = (each / SECOND for each in reader.native.silences(phase.number))
    least = _STEPS * at["step_ns"] / SECOND
    if at["completed"] < _LEARNING_STEPS:
        return max(_UNLEARNED_S, least)
    if phase.place < BATCH and phase.number != DATA:
        is_span = phase.name != "BETWEEN"
        known = longest > 0 if is_span else at["in_loop"] or (awaited and not at["training_over"])
        return max(_LEAST_APART_S if known else _UNLEARNED_S, least, _MARGIN * longest)
    own = phase.number != phase.place  # which may come only now and then
    if own and not longest:
        return max(_UNLEARNED_S, least)
    # One stall teaches nothing, or each would hide the next.
    return max(SHORTEST_HANG_S, least, _MARGIN * (longest if own else second))
