"""The whole job's ledger, for the flusher of its lead rank, within a small share of a core."""

import time

from stepring.goodput import Ledger
from stepring.live._follower import Follower
from stepring.run import Use

FEW_PROCESSES = 64  # so many are read afresh each time

_SHARE_OF_A_CORE = 0.005
_LONGEST_REST_S = 120.0  # resting longer would not make the new events any fewer


class JobLedger:
    """For one thread at a time. It has its own reader, so the diagnosis need not wait for it."""

    def __init__(self, run_path: str, prefix: str) -> None:
        self._prefix = prefix
        self._follower = Follower(run_path, live=True)
        self._ledger: Ledger | None = None
        self._lives: list[tuple[str, bool]] = []
        self._rested_at = 0.0

    def read(self, own: Use) -> Ledger | None:
        """None unless the lead rank is among `own`, the flusher's processes.

        In a large job it is as it last stood, until the rest is over or a rank here starts or ends.
        """
        if not own.attempts or 0 not in own.attempts[-1].ranks:
            return None
        latest = own.attempts[-1]
        lives = [(each.stream, each.running) for each in latest.ranks.values()]
        if latest.running and lives == self._lives and time.monotonic() < self._rested_at:
            return self._ledger

        began = time.thread_time()
        state = self._follower.read()
        # Rank 0 may have started again on another node since.
        leads = all(each.lead.stream.startswith(self._prefix) for each in state.use.attempts[-1:])
        self._ledger, self._lives = self._follower.ledger(state.use) if leads else None, lives
        if len(state.processes) > FEW_PROCESSES:
            rest = min((time.thread_time() - began) / _SHARE_OF_A_CORE, _LONGEST_REST_S)
            self._rested_at = time.monotonic() + rest
        return self._ledger
