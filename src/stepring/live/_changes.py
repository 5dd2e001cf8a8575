"""Decides when a finding is worth telling: it appeared, grew or was explained, or a hang ended."""

from collections.abc import Iterable
from dataclasses import replace

from stepring.model.report import Finding, FindingChange

_COST_GROWTH = 2.0
_LEAST_COST_GROWTH_S = 1.0
_SEVERITY_GROWTH = 0.25


class ChangeFilter:
    def __init__(self) -> None:
        self._told: dict[str, Finding] = {}  # as each stood when it was last told
        self._hangs: dict[str, Finding] = {}  # those that lasted, as they stood last time

    def changes(self, findings: Iterable[Finding], since_ns: int) -> list[FindingChange]:
        """Findings that were over by `since_ns` count as told."""
        present = {finding.id: finding for finding in findings}
        changes = [
            FindingChange("ended", replace(present.get(key, hang), ongoing=False))
            for key, hang in self._hangs.items()
            if key not in present or not present[key].ongoing
        ]
        told = {}
        for key, finding in present.items():
            before = self._told.get(key)
            told[key] = finding
            if key in self._hangs and not finding.ongoing:
                continue
            if before is None or (finding.ongoing and key not in self._hangs):
                if finding.ongoing or finding.end_ns > since_ns:
                    changes.append(FindingChange("new", finding))
            elif _is_better_explained(before, finding):
                changes.append(FindingChange("explained", finding))
            elif _has_grown(before, finding):
                changes.append(FindingChange("grown", finding))
            else:
                told[key] = before
        self._told = told
        self._hangs = {key: finding for key, finding in present.items() if finding.ongoing}
        return changes


def _is_better_explained(before: Finding, now: Finding) -> bool:
    """A stack that only moves is no news."""
    gained = (now.stack and not before.stack) or (now.stacks and not before.stacks)
    return bool(gained) or now.cause not in (None, before.cause)


def _has_grown(before: Finding, now: Finding) -> bool:
    least_s = max(before.cost_s * _COST_GROWTH, before.cost_s + _LEAST_COST_GROWTH_S)
    return now.cost_s >= least_s or now.severity >= before.severity + _SEVERITY_GROWTH
