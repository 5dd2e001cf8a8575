"""Ranks hosts by how much more often than the others they fail or straggle."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from math import exp, lgamma
from typing import NamedTuple

from stepring.fleet._rows import HostRow, Job, Part

_FALSE_ALARMS = 0.05  # the most that a fleet of equal hosts should have a suspect
_BORROWED_RUNS = 5  # how far the other roles speak for one that few hosts have had
_DOUBT_RUNS = 10  # added to each host's, so that one bad run of one ranks low
_MOST_EVIDENCE = 5


class _Test(NamedTuple):
    bad: int  # of the host's runs
    expected: float | None = None
    chance: float = 1.0  # of so many or more, were it like the others

    @property
    def excess(self) -> float:
        return max(self.bad - (self.expected or 0), 0)


def rank_hosts(jobs: Sequence[Job]) -> list[HostRow]:
    """Worst first. `jobs` are oldest first."""
    by_host: dict[str, list[Part]] = defaultdict(list)
    evidence: dict[str, list[str]] = defaultdict(list)
    for run, parts in jobs:
        for part in parts:
            by_host[part.host].append(part)
            if part.faults or part.straggled:
                evidence[part.host].append(run.path)
    failing = _test(by_host, lambda part: part.faults > 0)
    slow = _test(by_host, lambda part: part.straggled)
    tests = len(by_host) * sum(any(each.bad for each in kind.values()) for kind in (failing, slow))

    ranked = []
    for host, own in by_host.items():
        both = failing[host], slow[host]
        row = HostRow(
            host=host,
            suspect=any(each.bad > 1 and each.chance * tests < _FALSE_ALARMS for each in both),
            runs=len(own),
            used_s=sum(part.used_s for part in own),
            faults=sum(part.faults for part in own),
            fault_runs=failing[host].bad,
            expected_fault_runs=failing[host].expected,
            fault_s=sum(part.fault_s for part in own),
            straggler_runs=slow[host].bad,
            expected_straggler_runs=slow[host].expected,
            straggler_s=sum(part.straggler_s for part in own),
            exceptions=sum(part.exceptions for part in own),
            evidence=list(dict.fromkeys(reversed(evidence[host])))[:_MOST_EVIDENCE],
        )
        excess = sum(each.excess for each in both) / (row.runs + _DOUBT_RUNS)
        share = sum(each.bad for each in both) / row.runs
        ranked.append(((not row.suspect, -excess, -share, -row.fault_s - row.straggler_s), row))
    return [row for _, row in sorted(ranked)]


def _test(by_host: Mapping[str, list[Part]], is_bad: Callable[[Part], bool]) -> dict[str, _Test]:
    """Compares each host with the others in the same roles.

    A scheduler tends to give rank 0 to the same few hosts, and programs give rank 0 more to do.
    """
    runs = {host: Counter([each.role for each in own]) for host, own in by_host.items()}
    bad = {host: Counter([p.role for p in own if is_bad(p)]) for host, own in by_host.items()}
    all_runs, all_bad = sum(runs.values(), Counter[str]()), sum(bad.values(), Counter[str]())
    tests = {}
    for host, own in runs.items():
        their_runs, their_bad = all_runs - own, all_bad - bad[host]
        if not their_runs:
            tests[host] = _Test(bad[host].total())
            continue
        rate = spread = 0.0
        for role, count in own.items():
            borrowed = min(_BORROWED_RUNS, their_runs.total() - their_runs[role])
            seen, weight = their_runs[role] + borrowed, count / own.total()
            lent = borrowed * their_bad.total() / their_runs.total()
            rate += weight * (their_bad[role] + lent) / seen
            spread += weight**2 / seen
        known = min(1 / spread, their_runs.total())
        chance = _tail(bad[host].total(), own.total(), rate * known, (1 - rate) * known)
        tests[host] = _Test(bad[host].total(), round(rate * own.total(), 2), chance)
    return tests


def _tail(bad: int, runs: int, their_bad: float, their_good: float) -> float:
    """The beta-binomial chance of `bad` or more of `runs`, with Jeffreys's prior."""
    a, b = their_bad + 0.5, their_good + 0.5

    def log_beta(x: float, y: float) -> float:
        return lgamma(x) + lgamma(y) - lgamma(x + y)

    def chance(k: int) -> float:
        ways = lgamma(runs + 1) - lgamma(k + 1) - lgamma(runs - k + 1)
        return exp(ways + log_beta(k + a, runs - k + b) - log_beta(a, b))

    return 1 - sum(map(chance, range(bad)))
