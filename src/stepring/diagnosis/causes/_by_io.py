"""The training thread's own reads and writes."""

from stepring.diagnosis.causes._cause import Cause, Clue
from stepring.diagnosis.causes._counters import BLOCKED, Counters

_WAIT, _PRESSURE = "rank_io_wait", "rank_io_pressure"
_MOVED = {"read": "rank_read_bytes", "wrote": "rank_write_bytes"}


class Storage(Cause):
    name, order = "io", 50
    metrics = (_WAIT, BLOCKED, _PRESSURE, *_MOVED.values())

    def in_counters(self, counters: Counters) -> Clue | None:
        # A thread is blocked in that way by a GPU's driver too, and the pressure may be another's.
        own = counters.own
        seen_s = min(counters.waited_s(BLOCKED), 2 * own.get(_PRESSURE, 0))
        rates = {verb: own.get(name, 0) / counters.seconds for verb, name in _MOVED.items()}
        return Clue(max(counters.waited_s(_WAIT), seen_s), details=rates)

    def words(self, clue: Clue) -> str:
        return "waiting for storage"

    def advice(self, clue: Clue) -> str:
        rates = {verb: float(clue.details[verb]) / 1e6 for verb in _MOVED}
        moved = " and ".join(f"{verb} {mb:,.1f} MB" for verb, mb in rates.items() if mb >= 0.05)
        return (
            f"{f'It {moved} a second. ' if moved else ''}Move reads and writes off the training"
            " thread, into loader workers or a background writer, and see what else uses the disk."
        )
