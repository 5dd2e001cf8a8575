"""Sets a culprit's counters, over the time of a loss, against its peers' or its own past."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from stepring.model import SECOND
from stepring.run import Process, Samples

RUN, WAIT, THROTTLED = "rank_cpu_run", "rank_cpu_wait", "rank_cpu_throttled"
BLOCKED = "rank_storage_wait"

_COVERED = 0.25  # of a stretch, for its figures to stand for the whole
_SEEN = 0.3
_PRESSED = 0.03  # of the loss
_CHANCE = 0.25  # a counter varies by this share of itself for no reason


@dataclass(frozen=True)
class Counters:
    """One culprit's, over a stretch that has the loss in it."""

    own: Mapping[str, float]  # a counter's rise in the stretch, or a gauge's mean
    usual: Mapping[str, float]  # the same, of a stretch as long in which nothing was lost
    seconds: float
    lost_s: float
    others_s: float  # what else was lost in the stretch, which has first claim on any excess
    progress: float  # the work done in it, over that of the usual stretch
    idle_s: float  # of the usual stretch, if that is a peer's: its wait for the culprits

    def excess(self, name: str, *, by_work: bool = False) -> float:
        """Its rise beyond the usual. `by_work` if it comes with work done, and not with time."""
        if name not in self.own or name not in self.usual:
            return 0.0
        return max(self.own[name] - self.usual[name] * (self.progress if by_work else 1), 0)

    def waited_s(self, name: str) -> float:
        """How much of the loss a counter of the training thread's own waiting explains."""
        return self._claim(self.excess(name, by_work=True), name)

    def asleep_s(self) -> float:
        """The same for the time in which it neither ran nor asked to."""
        if not self._has_cpu_times():
            return 0.0
        own_s, usual_s = (self.seconds - each[RUN] - each[WAIT] for each in (self.own, self.usual))
        return self._claim(own_s - max(usual_s - self.idle_s, 0) * self.progress)

    def blocked_s(self, stalled_s: float = 0.0) -> float:
        """The same for waits that no signal can end. A few looks tell what kind its sleep was.

        They may be too few, so if any saw it blocked, a pressure of its own making counts as more.
        """
        seen_s, asleep_s = self.waited_s(BLOCKED), self.asleep_s()
        told = seen_s > 0 and max(seen_s, stalled_s) >= _SEEN * asleep_s
        return max(seen_s, asleep_s) if told else seen_s

    def pressed(self, name: str) -> bool:
        """Whether a pressure rose. The kernel averages it over busy CPUs, so it may be small."""
        return self.excess(name) > max(_PRESSED * self.lost_s, self.usual.get(name, 0) / 2)

    def denied_s(self) -> float:
        """The same for waiting for a CPU, but only as far as its usual work had to wait.

        On a busy host a rank also waits more if it computes more, or spins until a peer comes.
        """
        if not self._has_cpu_times():
            return 0.0
        run_s, usual_s = self.own[RUN], self.usual[RUN] * self.progress
        wait_s = self.own[WAIT] * (usual_s / run_s if run_s > usual_s else 1)
        return self._claim(wait_s - self.usual[WAIT] * self.progress, WAIT)

    def _has_cpu_times(self) -> bool:
        return all(name in each for name in (RUN, WAIT) for each in (self.own, self.usual))

    def _claim(self, excess_s: float, name: str = "") -> float:
        if excess_s < _CHANCE * self.usual.get(name, 0) * self.progress:
            return 0.0
        return min(max(excess_s - self.others_s, 0), self.lost_s)


def typical(
    samples: Samples, process: Process, edges: Sequence[int], names: Sequence[str]
) -> dict[str, float]:
    """Each counter's rise a second, and each gauge's mean: the median of the stretches."""
    found = {}
    for name, tallies in samples.of_rank(process, edges, names).items():
        levels = [tally.level(samples.metrics[name].kind) for tally in tallies]
        if known := [level for level in levels if level is not None]:
            found[name] = median(known)
    return found


@dataclass(frozen=True)
class Stretch:
    """Where to look for a loss in the counters. It holds no part of its window."""

    start_ns: int
    end_ns: int
    brief: bool  # the loss is a burst within it, and does not go on throughout
    lost_s: Mapping[Process, float]
    shared: bool  # any one of those ranks may have held up the rest
    others_s: float
    progress: float
    peers: Sequence[Process] = ()
    past: Sequence[int] = ()  # with no peers, the edges of some stretches in which all was well

    def read(self, samples: Samples, names: Sequence[str]) -> Iterator[Counters]:
        edges, seconds = [self.start_ns, self.end_ns], (self.end_ns - self.start_ns) / SECOND
        peers = [typical(samples, each, edges, names) for each in self.peers]
        idle_s = sum(self.lost_s.values()) * bool(peers)
        # All over the same edges first, since a host's ranks are then read in one pass.
        found = {process: samples.of_rank(process, edges, names) for process in self.lost_s}
        for process, lost_s in self.lost_s.items():
            if not (tallies := found[process]):
                continue
            others = peers or [typical(samples, process, self.past, names)]
            own, usual = {}, {}
            for name, (tally,) in tallies.items():
                kind = samples.metrics[name].kind
                level, levels = tally.level(kind), [each[name] for each in others if name in each]
                if level is not None and kind != "counter":
                    own[name] = level
                elif level is not None and tally.covered_s >= _COVERED * seconds:
                    if levels:
                        usual[name] = median(levels) * seconds
                    rest = usual.get(name, 0) / seconds if self.brief else level
                    own[name] = tally.amount + rest * (seconds - tally.covered_s)
            yield Counters(own, usual, seconds, lost_s, self.others_s, self.progress, idle_s)
