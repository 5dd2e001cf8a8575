"""Tells whether an attempt has stopped moving, or had when it died, and which rank is behind."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

from stepring.diagnosis.detectors._detector import Detector, Present, Scope, Subject
from stepring.model import SECOND
from stepring.run import Attempt, Process
from stepring.steps import BATCH, DATA, Phase, WindowReader

if TYPE_CHECKING:
    from stepring._core import Position

HANG = Scope(
    "hang",
    {
        "hang_s": "How long the job has made no progress",
        "limit_s": "The limit learned for the least advanced rank's phase",
        "waiting_ranks": "Ranks that are further on",
    },
    in_window=False,
)
SHORTEST_HANG_S = 3.0  # the least `limit_s`

_LEAST_APART_S = 60.0  # outside a step, where all sorts of work is done now and then
_UNLEARNED_S = 600.0
_STEPS = 10  # no limit is shorter than this many steps
_MARGIN = 3  # over the longest silence that the phase is known to have
_LEARNING_STEPS = 2


class Hang(Detector):
    scopes = (HANG,)

    def watch(self, present: Present) -> Iterable[Subject]:
        return filter(None, [_find(present)])


def _find(present: Present) -> Subject | None:
    attempt, reader, alive_ns = present
    all_ranks = reader.all_ranks
    phases = reader.phases()
    positions = _positions(attempt, reader)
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
        """On its own clock, since hosts' may differ."""
        at = positions[process]
        return (at["until_ns"] or alive_ns(process) - process.shift_ns) - at["moved_ns"]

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


def _positions(attempt: Attempt, reader: WindowReader) -> dict[Process, Position]:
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


def _limit(reader: WindowReader, phases: list[Phase], at: Position) -> float:
    phase = phases[at["phase"]]
    longest, second = (each / SECOND for each in reader.native.silences(phase.number))
    least = _STEPS * at["step_ns"] / SECOND
    if at["completed"] < _LEARNING_STEPS:
        return max(_UNLEARNED_S, least)
    if phase.place < BATCH and phase.number != DATA:
        is_span = phase.name != "BETWEEN"
        known = longest > 0 if is_span else at["in_loop"]
        return max(_LEAST_APART_S if known else _UNLEARNED_S, least, _MARGIN * longest)
    own = phase.number != phase.place  # which may come only now and then
    if own and not longest:
        return max(_UNLEARNED_S, least)
    # One stall teaches nothing, or each would hide the next.
    return max(SHORTEST_HANG_S, least, _MARGIN * (longest if own else second))
