"""A cgroup's limit on CPU time."""

from stepring._words import percent
from stepring.diagnosis.causes._cause import Cause, Clue
from stepring.diagnosis.causes._counters import RUN, THROTTLED, WAIT, Counters

_QUOTA, _CORES = "rank_cpu_quota", "rank_cpu_cores"


class CpuQuota(Cause):
    name, order = "cpu_quota", 30
    metrics = (RUN, WAIT, THROTTLED, _QUOTA, _CORES)

    def in_counters(self, counters: Counters) -> Clue | None:
        # The group may be throttled while the rank sleeps, so the rank must have waited too.
        own = counters.own
        if not (throttled_s := own.get(THROTTLED, 0)):
            return None
        details = {name: own[name] for name in (_QUOTA, _CORES) if name in own}
        share = min(throttled_s / counters.seconds, 1)
        return Clue(min(counters.denied_s(), throttled_s), details=details | {"share": share})

    def words(self, clue: Clue) -> str:
        return "throttling by its CPU quota"

    def advice(self, clue: Clue) -> str:
        quota, cores = clue.details.get(_QUOTA), clue.details.get(_CORES)
        allows = f"allows {quota:.3g} core{'s' * (quota != 1)}, and " if quota else ""
        seen = f", though it sees {cores:.0f} CPUs" if cores and cores != 1 else ""
        return (
            f"Its cgroup {allows}ran out in {percent(float(clue.details['share']))} of the periods."
            " Raise the container's CPU limit, or use fewer loader workers and threads"
            f" (OMP_NUM_THREADS){seen}."
        )
