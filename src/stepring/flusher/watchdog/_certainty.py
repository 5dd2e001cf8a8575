"""When a standstill is certain to be a hang. Any doubt is for letting the job be."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from stepring.flusher.watchdog._board import Still
from stepring.flusher.watchdog._kernel import Vitals

if TYPE_CHECKING:
    from stepring.diagnosis import Standing

IN_BATCH_S = 15.0  # the least limit
_IN_DATA_S = 60.0
_ALL_WAITING_S = 60.0
_ELSEWHERE_S = 300.0  # where work that nobody marked is usually done
_AT_LONG_WORK_S = 1800.0

_FIRST_STEPS = 3
# Each a second. Less than this is what loggers and idle workers do.
_BYTES, _PAGE_FAULTS, _CHILDREN_CPU_S = 256 << 10, 256, 0.1

_WORDS = "save|saving|checkpoint|ckpt|valid|eval|test|predict|compile|upload"
_LONG_SPAN = re.compile(rf"(^|[^a-z])({_WORDS})", re.IGNORECASE)
# A frame is like "train.py:88 main". Not by `test`, or by a word inside a name, since whole
# programs run under `test_x` and `train_and_evaluate`.
_LONG_FRAME = re.compile(
    r"[ .]_*(save|checkpoint|ckpt|validat\w+|eval|evaluat\w+|compile|upload)(_\w*)?$"
)
# Activation checkpointing, and any call of a compiled model.
_ORDINARY = re.compile(r"-packages/.* (checkpoint|compile_wrapper)$")
# Or a prompt or a notebook, which may be idle for as long as its user likes.
_DEBUGGER = re.compile(
    r"(^|/)((\w?pdb\w*|bdb|debugger|_?pydev\w*)\.py:"
    r"|(debugpy|pudb|IPython/terminal|ipykernel|_pyrepl)/)"
    r"|^python3[^/]*/code\.py:"
)


class Look(NamedTuple):
    """A running rank, at one moment."""

    standing: Standing
    record: object  # changes with its spans, and with any move of its stack
    open_spans: Sequence[str]
    stacks: Sequence[Sequence[str]]  # its own, and its workers'
    vitals: Vitals


def shows_life(before: Look, now: Look, seconds: float) -> bool:
    """Its own use of the CPU says nothing: a wait for a GPU spins, and so do many hangs."""
    if (before.standing, before.record) != (
        now.standing,
        now.record,
    ) or before.vitals.own_bytes != now.vitals.own_bytes:
        return True
    return (
        now.vitals.bytes - before.vitals.bytes > _BYTES * seconds
        or now.vitals.page_faults - before.vitals.page_faults > _PAGE_FAULTS * seconds
        or now.vitals.children_cpu_s - before.vitals.children_cpu_s > _CHILDREN_CPU_S * seconds
    )


def limit_s(look: Look) -> float | None:
    """For how long it may show no life. None if there is no such limit."""
    standing = look.standing
    frames = [frame for stack in look.stacks for frame in stack]
    if (
        standing.steps[1] < _FIRST_STEPS
        or standing.training_over
        or look.vitals.held
        or any(map(_LONG_SPAN.search, look.open_spans))
        or any(map(_DEBUGGER.search, frames))
    ):
        return None
    least_s = {"batch": IN_BATCH_S, "data": _IN_DATA_S}.get(standing.place, _ELSEWHERE_S)
    if look.vitals.in_storage:
        least_s = _ELSEWHERE_S
    if any(_LONG_FRAME.search(each) and not _ORDINARY.search(each) for each in frames):
        least_s = _AT_LONG_WORK_S
    return max(least_s, standing.limit_s)


def is_certain(ranks: Sequence[Still], size: int) -> bool:
    """Whether all of a job's ranks have been still for as long as any that others may wait for."""
    if sorted(each.rank for each in ranks) != list(range(size)):
        return False
    running = [each for each in ranks if each.limit_s]
    least = [min(each.steps[n] for each in running) for n in (0, 1)]

    def only_waits(rank: Still) -> bool:
        ahead = rank.steps[0] > least[0] and rank.steps[1] > least[1]
        return (rank.in_collective or ahead) and rank.limit_s < _AT_LONG_WORK_S

    limits = [each.limit_s for each in running if not only_waits(each)]
    limits = limits or [_ALL_WAITING_S, *(each.limit_s for each in running)]
    return min(each.quiet_s for each in running) >= max(limits)
