"""How often to checkpoint, by Young's formula as Daly refined it.

The model has faults strike at random, at a steady rate, and each cost the work since the last save.
"""

import math

from stepring.goodput._ledger import Ledger
from stepring.goodput._metrics import span_total
from stepring.model import SECOND
from stepring.model.report import CheckpointAdvice

LEAST_FAULTS = 2
LEAST_CHECKPOINTS = 2

_WORK = ("productive", "warmup", "input", "validation", "reprocessing")


def best_interval(cost: float, between_faults: float) -> float:
    """The work between two saves that gives the least expected wall time."""
    if cost >= 2 * between_faults:
        return between_faults
    ratio = cost / (2 * between_faults)
    return math.sqrt(2 * cost * between_faults) * (1 + math.sqrt(ratio) / 3 + ratio / 9) - cost


def slowdown(interval: float, cost: float, between_faults: float) -> float:
    """The expected wall time for each second of work, restarts aside."""
    return between_faults * math.expm1(min((interval + cost) / between_faults, 500)) / interval


def checkpoint_advice(ledger: Ledger) -> CheckpointAdvice:
    faults = sum(entry.attempt.fault is not None for entry in ledger.entries)
    checkpoints, blocked_ns = span_total(ledger, "CHECKPOINT")
    batches = sum(entry.batches.count for entry in ledger.entries)
    work = sum(map(ledger.total, _WORK)) / SECOND
    exposed = work + (ledger.total("checkpoint") + ledger.total("detection")) / SECOND

    cost = blocked_ns / checkpoints / SECOND if checkpoints else None
    between_faults = exposed / faults if faults else None
    current = work / checkpoints if checkpoints else None
    evidence = faults, checkpoints, cost, between_faults, current
    too_few = faults < LEAST_FAULTS or checkpoints < LEAST_CHECKPOINTS
    if too_few or not (cost and between_faults and current and batches):
        return CheckpointAdvice(False, *evidence)
    interval = best_interval(cost, between_faults)
    ratio = slowdown(interval, cost, between_faults) / slowdown(current, cost, between_faults)
    steps = max(round(interval * batches / work), 1)
    return CheckpointAdvice(True, *evidence, interval, steps, max(1 - ratio, 0) * exposed)
