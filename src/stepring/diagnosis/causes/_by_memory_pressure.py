"""The kernel, finding memory for the rank or fetching back what it took."""

from stepring.diagnosis.causes._cause import Cause, Clue
from stepring.diagnosis.causes._counters import BLOCKED, RUN, WAIT, Counters

_PRESSURE, _FAULTS = "rank_memory_pressure", "rank_major_faults"
_FREE, _LIMIT, _USED = "rank_memory_free", "rank_memory_limit", "rank_memory_used"
_SLOWEST_FAULT_S = 0.01
_FULL = 0.05  # of the limit, left free


class MemoryPressure(Cause):
    name, order = "memory_pressure", 40
    metrics = (_PRESSURE, _FAULTS, _FREE, _LIMIT, _USED, BLOCKED, RUN, WAIT)

    def in_counters(self, counters: Counters) -> Clue | None:
        # The pressure may be the whole host's, so the rank must show a sign of it too.
        own, faults = counters.own, counters.excess(_FAULTS, by_work=True)
        full = own.get(_FREE, 1) < _FULL * own.get(_LIMIT, 0)  # it then reclaims on its own CPU
        felt_s = counters.lost_s if full else counters.blocked_s()
        paging_s = min(counters.blocked_s(), faults * _SLOWEST_FAULT_S)
        seconds = min(counters.excess(_PRESSURE) - counters.others_s, felt_s)
        seconds = max(seconds, paging_s * counters.pressed(_PRESSURE))
        details = {name: own[name] for name in (_LIMIT, _USED) if name in own}
        return Clue(seconds, details=details | {"faults": faults / counters.seconds})

    def words(self, clue: Clue) -> str:
        return "waiting for memory"

    def advice(self, clue: Clue) -> str:
        used, limit = clue.details.get(_USED), clue.details.get(_LIMIT)
        holds = f"It held {used:.3g} GB of the {limit:.3g} GB allowed. " if used and limit else ""
        faults = round(float(clue.details["faults"]))
        paged = f"It fetched {faults:,} pages a second back from storage. " if faults else ""
        return (
            f"{holds}{paged}Give the job more memory, or hold less: fewer loader workers, less"
            " prefetching, a smaller cache of samples."
        )
