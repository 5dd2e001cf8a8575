"""A data-parallel job of 10 steps a second, with a straggler and restarts, and its truth.

It is drawn a rank at a time, so memory grows with the steps and not with the ranks.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.large import encoder
from benchmarks.large.encoder import BACKWARD, BATCH, DATA, END, FORWARD, OPTIMIZER, START

FLUSH_NS = 50_000_000  # how often a flusher writes
REDONE_STEPS = 20
DOWNTIME_S = 30

_SECOND = 10**9
_EPOCH_NS = 1_700_000_000 * _SECOND
_RANKS_A_HOST = 8
_PHASE_NS = np.array([5e6, 28e6, 52e6, 8e6])  # DATA, FORWARD, BACKWARD, OPTIMIZER
_JITTER = 0.02
_REDUCE_NS = 4_000_000
_DELAY_NS = 40_000_000
_GAP_NS = 2_000
_STEP = np.array(
    [
        *((DATA, START), (DATA, END), (BATCH, START), (FORWARD, START), (FORWARD, END)),
        *((BACKWARD, START), (BACKWARD, END), (OPTIMIZER, START), (OPTIMIZER, END), (BATCH, END)),
    ]
)


@dataclass(frozen=True)
class Job:
    """Each attempt but the last is killed, and the next redoes its last `REDONE_STEPS`."""

    ranks: int
    events: int  # at least
    attempts: int = 2
    flush_ns: int = FLUSH_NS  # 0 for full chunks
    seed: int = 0

    @property
    def steps(self) -> int:
        """Of each attempt."""
        return -(-self.events // (self.ranks * self.attempts * len(_STEP)))


@dataclass(frozen=True)
class Truth:
    events: int
    batches: int  # of one rank
    straggler: int  # slow in DATA, in the middle half of the last attempt
    straggler_cost_s: float
    killed: list[int]  # the first rank to die, by attempt


def write_job(path: Path, job: Job) -> Truth:
    if job.ranks < 2 or job.attempts < 1 or job.steps <= 4 * REDONE_STEPS:
        raise ValueError(f"a job needs 2 ranks, and over {4 * REDONE_STEPS} steps in each attempt")
    rng = np.random.default_rng(job.seed)
    straggler, *killed = rng.integers(job.ranks, size=job.attempts).tolist()
    start_ns, events = _EPOCH_NS, 0
    for number, victim in enumerate([*killed, None]):
        attempt = _Attempt(job, number, start_ns, straggler if victim is None else None)
        for rank in range(job.ranks):
            rows = attempt.rows(rank, victim)
            about = {
                "stepring.run": path.name,
                "stepring.world_size": str(job.ranks),
                "host.name": f"node-{rank // _RANKS_A_HOST}",
            }
            stream = path / "journal" / rng.bytes(10).hex()
            encoder.write_stream(stream, about, rank, rows, job.flush_ns)
            events += len(rows)
        start_ns = attempt.end_ns + DOWNTIME_S * _SECOND
    return Truth(events, job.steps * job.attempts, straggler, attempt.cost_s, killed)


class _Attempt:
    """The ranks meet at the end of each BACKWARD, when the last of them has got there."""

    def __init__(self, job: Job, number: int, start_ns: int, straggler: int | None) -> None:
        self._job, self._number, self._start_ns, self._straggler = job, number, start_ns, straggler
        latest = unhindered = np.zeros(job.steps, np.int64)
        for rank in range(job.ranks):
            phases = self._phases(rank)
            way = phases[:3].sum(axis=0) + np.r_[0, phases[3, :-1]]
            unhindered = np.maximum(unhindered, way)
            latest = np.maximum(latest, way + self._delay(rank))
        self.cost_s = float((latest - unhindered).sum() / _SECOND)
        self._met_ns = start_ns + _SECOND + np.cumsum(latest + _REDUCE_NS)
        self.end_ns = int(self._met_ns[-1]) + _SECOND

    def _phases(self, rank: int) -> np.ndarray:
        rng = np.random.default_rng([self._job.seed, self._number, rank])
        noise = rng.standard_normal((len(_PHASE_NS), self._job.steps))
        return (_PHASE_NS[:, None] * np.exp(_JITTER * noise)).astype(np.int64)

    def _delay(self, rank: int) -> np.ndarray:
        delay = np.zeros(self._job.steps, np.int64)
        if rank == self._straggler:
            delay[len(delay) // 4 : 3 * len(delay) // 4] = _DELAY_NS
        return delay

    def rows(self, rank: int, victim: int | None) -> np.ndarray:
        steps, met = self._job.steps, self._met_ns
        data, forward, _, optimizer = self._phases(rank)
        done = met + optimizer
        began = np.r_[self._start_ns + _SECOND, done[:-1]]
        loaded = began + data + self._delay(rank)
        forwarded = loaded + forward
        times = [began, loaded, loaded, loaded, forwarded, forwarded, met, met, done, done]

        rows = np.empty(steps * len(_STEP) + 2, encoder.ROW)
        table = rows[1:-1].reshape(steps, len(_STEP))
        for index, time_ns in enumerate(times):
            table["time_ns"][:, index] = time_ns + _GAP_NS * ((index - 8) % len(_STEP) + 1)
        table["time_ns"][:, 6:8] = met[:, None] + [0, _GAP_NS]
        table["name"], table["kind"] = _STEP.T
        numbers = self._number * (steps - REDONE_STEPS) + np.arange(steps)
        table["step"] = np.where(_STEP[:, 1] == START, numbers[:, None], -1)
        rows[0] = self._start_ns, -1, encoder.PROCESS_START, encoder.INSTANT
        ending = encoder.PROCESS_END if victim is None else encoder.PROCESS_LOST
        rows[-1] = self.end_ns - (rank == victim) * _SECOND // 2, -1, ending, encoder.INSTANT
        return rows
