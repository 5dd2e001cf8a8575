"""Time that did not become training. docs/goodput.md has the definitions."""

from dataclasses import dataclass
from typing import NamedTuple

from stepring._words import plain

_WORDS = {
    "startup": "starting up",
    "warmup": "warming up",
    "input": "waiting for input",
    "validation": "in validation",
    "checkpoint": "blocked on checkpoints",
    "detection": "noticing a fault",
    "downtime": "down",
    "restart": "restarting",
    "reprocessing": "redoing steps",
    "other": "outside completed batches",
    "hang": "hung",
    "straggler": "waiting for a straggler",
    "stall": "in stalls",
    "slowdown": "in slower steps",
    "diverged": "after the loss diverged",
    "slow_link": "waiting on a slow link",
    "stage_imbalance": "waiting for a busier stage",
    "work_imbalance": "waiting for larger batches",
    "input_imbalance": "waiting for one rank's input",
    "unattributed": "in no span",
}


class Claim(NamedTuple):
    """Seconds that the diagnosis shows were lost. No two claims are to the same ones."""

    kind: str  # a key of `loss_s`
    bucket: str  # where the lead rank's time has them
    start_ns: int
    end_ns: int
    seconds: float
    attempt: int = 0
    finding: str | None = None  # its id


@dataclass(frozen=True, slots=True)
class Fix:
    kind: str  # a key of `loss_s`, or "recovery"
    saving_s: float
    share: float  # of the wall time
    summary: str
    advice: str
    finding: str | None  # its id


def loss_words(kind: str) -> str:
    return _WORDS.get(kind) or plain(kind[:60]).replace("_", " ")
