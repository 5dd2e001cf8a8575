"""What one job's record holds against each of its hosts."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from stepring.fleet._rows import Part
from stepring.model import SECOND
from stepring.model.report import HANG, Fault, Finding, Report
from stepring.run import Attempt

_CAUSES_IN_HARDWARE = ("xid", "ecc")
_CAUSES_IN_PROGRAMS = ("gc", "compile", "allocator_retries", "out_of_memory", "disk_full")
_HARDWARE_ERROR = re.compile(
    r"uncorrectable (ECC|NVLink)|ECC error|fallen off the bus|GPU is lost"
    r"|(CUDA|HIP) error: (unspecified launch failure|unknown error)"
    r"|devices? (is/are|are) busy or unavailable|\[Errno 5\]"
)
_AT_ONCE_NS = SECOND // 4


def parts_of(report: Report, attempts: Sequence[Attempt]) -> Iterator[Part]:
    used_s: dict[str, float] = defaultdict(float)
    fault_s: dict[str, float] = defaultdict(float)
    straggler_s: dict[str, float] = defaultdict(float)
    faults: Counter[str] = Counter()
    exceptions: Counter[str] = Counter()
    fault_in = {each.attempt: each for each in report.faults}
    hang_in = {each.attempt: each for each in report.findings if each.type == HANG}
    for number, attempt in enumerate(attempts, 1):
        for each in filter(None, {process.host for process in attempt.ranks.values()}):
            used_s[each] += (attempt.last_ns - attempt.first_ns) / SECOND
        fault, hang = fault_in.get(number), hang_in.get(number)
        if host := _host_at_fault(attempt, fault, hang):
            faults[host] += 1
            fault_s[host] += max(fault.cost_s if fault else 0, hang.cost_s if hang else 0)
        elif fault and fault.host and fault.kind == "exception" and not hang:
            exceptions[fault.host] += 1
    for finding in report.findings:
        hosts = _slow_hosts(finding, attempts[finding.attempt - 1])
        for each in hosts:
            straggler_s[each] += finding.cost_s / len(hosts)

    leads = {attempt.lead.host for attempt in attempts}
    alone = all(len({each.host for each in attempt.ranks.values()}) == 1 for attempt in attempts)
    for each in sorted(used_s):
        role = "alone" if alone else "lead" if each in leads else "other"
        failing = faults[each], fault_s[each], exceptions[each]
        yield Part(each, role, used_s[each], *failing, each in straggler_s, straggler_s[each])


def _host_at_fault(attempt: Attempt, fault: Fault | None, hang: Finding | None) -> str | None:
    if fault is not None:
        said = str(fault.exception.message) if fault.exception else ""
        if fault.cause in _CAUSES_IN_HARDWARE or _HARDWARE_ERROR.search(said):
            return attempt.endings[0].process.host
        if fault.cause in _CAUSES_IN_PROGRAMS:
            return None
    if hang is not None:  # what ended it, a timeout or a kill, came to the others too
        of_program = hang.pattern == "mismatch" or hang.cause in _CAUSES_IN_PROGRAMS
        everyone = len(hang.ranks) == len(attempt.ranks)
        return None if of_program or everyone else hang.host
    if fault is None or fault.kind == "exception":
        return None
    # A scheduler's kill comes to all hosts together, and which is first means nothing.
    first, *rest = attempt.endings
    together = any(
        each.how == first.how
        and each.process.host != fault.host
        and each.order_ns - first.order_ns < _AT_ONCE_NS
        for each in rest
    )
    return None if together else fault.host


def _slow_hosts(finding: Finding, attempt: Attempt) -> set[str]:
    ranks = (attempt.ranks[rank] for rank in finding.ranks if rank in attempt.ranks)
    hosts = {each.host for each in ranks if each.host}
    if finding.type == "slow_link":  # between two hosts, it could be either's
        return hosts if len(hosts) == 1 else set()
    fixed = finding.type == "straggler" and finding.pattern == "fixed"
    return hosts if fixed and finding.cause not in _CAUSES_IN_PROGRAMS else set()
