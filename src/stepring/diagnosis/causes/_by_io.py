"""The training thread's own reads and writes."""

from stepring.diagnosis.causes._cause import Cause, Clue
from stepring.diagnosis.causes._counters import BLOCKED, RUN, WAIT, Counters

_DELAY, _PRESSURE = "rank_io_wait", "rank_io_pressure"
_LEAST_BYTES = 1e6
_MOVED = {"read": "rank_read_bytes", "wrote": "rank_write_bytes"}


class Storage(Cause):
    name, order = "io", 50
    metrics = (RUN, WAIT, _DELAY, BLOCKED, _PRESSURE, *_MOVED.values())

    def in_counters(self, counters: Counters) -> Clue | None:
        # A thread is blocked in that way by a GPU's driver too, so storage must have been busy.
        own = counters.own
        moved = any(
            counters.excess(name, by_work=True) > max(own.get(name, 0) / 2, _LEAST_BYTES)
            for name in _MOVED.values()
        )
        busy = moved or counters.pressed(_PRESSURE)
        seen_s = counters.blocked_s(own.get(_PRESSURE, 0) * moved) if busy else 0
        rates = {verb: own.get(name, 0) / counters.seconds for verb, name in _MOVED.items()}
        return Clue(max(counters.waited_s(_DELAY), seen_s), details=rates)

    def words(self, clue: Clue) -> str:
        return "waiting for storage"

    def advice(self, clue: Clue) -> str:
        rates = {verb: float(clue.details[verb]) / 1e6 for verb in _MOVED}
        moved = " and ".join(f"{verb} {mb:,.1f} MB" for verb, mb in rates.items() if mb >= 0.05)
        return (
            f"{f'It {moved} a second. ' if moved else ''}Move reads and writes off the training"
            " thread, into loader workers or a background writer, and see what else uses the disk."
        )
