"""Net goodput and losses as metrics, from the job's ledger and the latest diagnosis."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from stepring.goodput import Ledger, Losses, count_losses
from stepring.model import Point
from stepring.model.report import BUCKETS, HANG, Claim, Finding
from stepring.run import Attempt

MAX_TYPES = 16


class Seen(NamedTuple):
    """What a round of the diagnosis saw."""

    attempts: Sequence[Attempt] = ()
    findings: Sequence[Finding] = ()
    claims: Sequence[Claim] = ()
    partial: bool = True


def losses_of(ledger: Ledger, seen: Seen) -> Losses:
    """A node numbers only its own attempts, and has its own timeline, so the leads are matched."""
    leads = {each.attempt.lead.stream: (n, each) for n, each in enumerate(ledger.entries, 1)}
    findings, claims = [], []
    for own, attempt in enumerate(seen.attempts, 1):
        if attempt.lead.stream not in leads:
            continue
        number, entry = leads[attempt.lead.stream]
        ns = entry.attempt.lead.shift_ns - attempt.lead.shift_ns
        findings += [
            replace(each, attempt=number, start_ns=each.start_ns + ns, end_ns=each.end_ns + ns)
            for each in seen.findings
            if each.attempt == own and each.type == HANG
        ]
        claims += [
            each._replace(attempt=number, start_ns=each.start_ns + ns, end_ns=each.end_ns + ns)
            for each in seen.claims
            if each.attempt == own
        ]
    return count_losses(ledger, findings, claims)


class LossSeries:
    def __init__(self) -> None:
        # Once in, always in: over OTLP, a series that vanished would seem unchanged.
        self._kinds = [bucket for bucket in BUCKETS if bucket != "productive"] + [HANG]
        self._most = len(self._kinds) + MAX_TYPES

    def points(self, losses: Losses, *, partial: bool) -> Iterator[Point]:
        if (net_goodput := losses.net_goodput) is not None:
            yield Point("stepring_net_goodput_ratio", {}, net_goodput)
            yield Point("stepring_net_goodput_partial", {}, int(partial))
        loss_s = losses.loss_s
        self._kinds = list(dict.fromkeys([*self._kinds, *loss_s]))[: self._most]
        shown = {kind: loss_s.pop(kind, 0.0) for kind in self._kinds}
        shown["other"] += sum(loss_s.values())
        for kind, seconds in shown.items():
            yield Point("stepring_loss_seconds", {"kind": kind}, seconds)
