"""Other threads or processes on the rank's cores."""

from stepring._words import counted, percent
from stepring.diagnosis.causes._cause import Cause, Clue
from stepring.diagnosis.causes._counters import RUN, THROTTLED, WAIT, Counters

_CORES = "rank_cpu_cores"


class CpuContention(Cause):
    name, order = "cpu_contention", 60
    metrics = (RUN, WAIT, THROTTLED, _CORES)

    def in_counters(self, counters: Counters) -> Clue | None:
        own = counters.own
        if not (denied_s := counters.denied_s()):
            return None
        details = {"share": own[WAIT] / (own[WAIT] + own[RUN]), "cores": own.get(_CORES, 0)}
        # Time under a quota counts as waiting too.
        return Clue(min(denied_s, own[WAIT] - own.get(THROTTLED, 0)), details=details)

    def words(self, clue: Clue) -> str:
        return "waiting for a CPU"

    def advice(self, clue: Clue) -> str:
        cores = round(float(clue.details["cores"]))
        where = f", on {counted(cores, 'core')}" if cores else ""
        share = percent(float(clue.details["share"]))
        return (
            f"Its training thread had no CPU for {share} of the time that it could have run{where}."
            " See what else runs there, use fewer loader workers and threads, or give each rank"
            " cores of its own."
        )
