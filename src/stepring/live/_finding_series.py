"""Findings as metrics: a few series for each kind, which is a type, a rank and a phase."""

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence

from stepring.model import Point
from stepring.model.report import Finding, Parallelism, stack_place

MAX_KINDS = 32
MAX_AXES = 8

_LABELS = ("type", "rank", "phase")
_Kind = tuple[str | int | None, ...]
_Labels = tuple[tuple[str, str], ...]


class FindingSeries:
    def __init__(self) -> None:
        self._shown: list[_Kind] = []
        self._explained: list[_Labels] = []

    def points(self, findings: Sequence[Finding], current: Container[str]) -> Iterator[Point]:
        """`current` has the ids of those that still hold."""
        kinds: dict[_Kind, list[Finding]] = defaultdict(list)
        for finding in findings:
            kinds[finding.type, finding.rank, finding.phase].append(finding)
        active = {kind: [f for f in each if f.id in current] for kind, each in kinds.items()}
        costs = {kind: sum(f.cost_s for f in each) for kind, each in kinds.items()}

        def importance(kind: _Kind) -> tuple[bool, bool, float]:
            now = active.get(kind, [])
            return any(each.ongoing for each in now), bool(now), costs.get(kind, 0.0)

        # A kind that has gone stays, as zeros: over OTLP, one that vanished would seem unchanged.
        candidates = dict.fromkeys([*self._shown, *kinds])
        self._shown = sorted(candidates, key=importance, reverse=True)[:MAX_KINDS]
        shown = 0
        explained = []
        for kind in self._shown:
            labels = {k: str(v) for k, v in zip(_LABELS, kind, strict=True) if v is not None}
            telling = active.get(kind) or kinds.get(kind, [])
            severity = max((finding.severity for finding in telling), default=0.0)
            yield Point("stepring_finding_active", labels, int(bool(active.get(kind))))
            yield Point("stepring_finding_severity", labels, severity)
            yield Point("stepring_finding_cost_seconds", labels, costs.get(kind, 0.0))
            shown += len(kinds.get(kind, []))
            if known := _explanation(active.get(kind, [])):
                explained.append(tuple((labels | known).items()))
        self._explained = list(dict.fromkeys([*explained, *self._explained]))[:MAX_KINDS]
        for each in self._explained:
            yield Point("stepring_finding_info", dict(each), int(each in explained))
        yield Point("stepring_omitted_findings", {}, len(findings) - shown)
        lasting = (f.evidence.get("hang_s", f.cost_s) for f in findings if f.ongoing)
        yield Point("stepring_hang_seconds", {}, max(lasting, default=0.0))


def _explanation(findings: Sequence[Finding]) -> dict[str, str]:
    """Apart from the other series, so that an alert does not begin again when its cause arrives."""
    if not findings:
        return {}
    worst = max(findings, key=lambda each: (each.ongoing, each.cost_s))
    known = {"cause": worst.cause, "frame": stack_place(worst.stack)}
    return {key: value for key, value in known.items() if value}


def parallelism_points(figures: Parallelism | None) -> Iterator[Point]:
    if figures is None:
        return
    for axis, size in list(figures.layout.items())[:MAX_AXES]:
        yield Point("stepring_layout_size", {"axis": axis}, size)
    values = {
        "stepring_slowdown_ratio": figures.slowdown,
        "stepring_communication_seconds": figures.communication_s,
        "stepring_bubble_seconds": figures.bubble_s,
    }
    yield from (Point(name, {}, value) for name, value in values.items() if value is not None)
