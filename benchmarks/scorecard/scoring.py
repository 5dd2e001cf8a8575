"""Marks each run's findings against its truth."""

from dataclasses import dataclass
from pathlib import Path

import stepring
from benchmarks.scorecard.truth import FIFTH, HEALTHY, Truth, load_truth

COST_TOLERANCE = 0.1
LEAST_COSTED = 0.95  # the share of right findings whose cost must be within the tolerance
NET_TOLERANCE = 0.02  # of the wall time
LEAST_NET = 0.95  # the share of runs whose net_goodput must be within it
SURE = 0.9  # a confidence, and the share of such findings that must be right

# Every fault is in one group, and counts in the total.
GROUPS = LARGE, SMALL, UNSEEN = "a fifth of a step or more", "down to a twentieth", "unseen waits"
LEAST_RIGHT = {LARGE: 0.97, SMALL: 0.9}
# A vague answer has the right type, and leaves the rank or the phase open.
OUTCOMES = RIGHT, VAGUE, SILENT, WRONG = "right", "vague", "silent", "wrong"

_ALL_IS_WELL = "compute_bound"  # healthy runs have it too
_ALARMS = ("straggler", "hang")
_OF_THE_JOB = ("input_bound", "checkpoint_pressure", "slowdown")
_PHASE_IN_THE_NAME = ("input_bound", "checkpoint_pressure", "checkpoint_skew")


@dataclass(frozen=True)
class Score:
    name: str
    truth: Truth
    findings: list[dict]  # the costliest first, and a hang before all
    dropped: int
    net_error: float = 0.0  # net_goodput, less the truth

    @property
    def healthy(self) -> bool:
        return self.truth.healthy

    @property
    def group(self) -> str:
        truth = self.truth
        if self.healthy:
            return HEALTHY
        # With no collectives, a rank that is slow there and one that waits there look alike.
        if not truth.collectives and truth.phase == "BACKWARD" and truth.type not in _OF_THE_JOB:
            return UNSEEN
        return SMALL if truth.delay < FIFTH else LARGE

    @property
    def gated(self) -> bool:
        return self.group != UNSEEN

    @property
    def complaints(self) -> list[dict]:
        return [found for found in self.findings if found["type"] != _ALL_IS_WELL]

    @property
    def outcome(self) -> str:
        if not (mistakes := set(self.mistakes)):
            return RIGHT
        if mistakes == {"nothing found"}:
            return SILENT
        return VAGUE if mistakes <= {"no rank", "no phase"} else WRONG

    @property
    def mistakes(self) -> list[str]:
        if self.healthy:
            alarms = any(found["type"] in _ALARMS for found in self.findings)
            return ["false alarm"] if alarms else []
        if not self.complaints:
            return ["nothing found"]
        return _mistakes_in(self.complaints[0], self.truth)

    @property
    def other_findings(self) -> list[str]:
        """The types of what a healthy run has that is no false alarm."""
        types = {found["type"] for found in self.complaints if self.healthy}
        return sorted(types - set(_ALARMS))

    @property
    def sure(self) -> list[bool]:
        """Whether each finding with a high confidence is right.

        The truth does not say what ordinary checkpoints cost, so a finding of that is left out.
        """
        truth = self.truth
        unjudged = "checkpoint_pressure" if truth.saves else None
        return [
            not _mistakes_in(found, truth)
            for found in self.complaints
            if found["confidence"] >= SURE
            and (found["type"] == truth.type or found["type"] != unjudged)
        ]

    @property
    def cost_error(self) -> float | None:
        """As a share of the true loss. Only the right finding has a cost to compare."""
        if self.healthy or self.mistakes:
            return None
        found, truth = self.complaints[0], self.truth
        loss_s = truth.loss_s if found["type"] == truth.type else truth.other_loss_s
        return found["cost_s"] / loss_s - 1

    @property
    def cost_missed(self) -> bool:
        return self.cost_error is not None and abs(self.cost_error) > COST_TOLERANCE

    @property
    def net_missed(self) -> bool:
        return abs(self.net_error) > NET_TOLERANCE

    @property
    def remarks(self) -> list[str]:
        """Flaws that are no mistake in the chief finding."""
        truth = self.truth
        remarks = [f"has {kind}" for kind in self.other_findings]
        if self.healthy or self.mistakes:
            return remarks
        if truth.type in ("stall", "hang") and self.complaints[0]["step"] != truth.steps[0]:
            remarks.append("wrong step")
        if truth.cause != "rotating" and any(
            finding["type"] in _ALARMS and not ranks_of(finding) <= set(truth.ranks)
            for finding in self.complaints[1:]
        ):
            remarks.append("an innocent rank is blamed too")
        if not all(self.sure):
            remarks.append("a further finding is sure and wrong")
        return remarks


def score(run: Path) -> Score:
    report = stepring.open_run(run).report()
    findings = sorted(report["findings"], key=lambda f: (f["type"] != "hang", -f["cost_s"]))
    truth = load_truth(run)
    net_error = report["net_goodput"] - truth.net_s / report["wall_s"]
    return Score(run.name, truth, findings, report["events"]["dropped"], net_error)


def ranks_of(finding: dict) -> set[int]:
    return {finding["rank"], *finding["ranks"]} - {None}


def _mistakes_in(found: dict, truth: Truth) -> list[str]:
    if found["type"] not in (truth.type, truth.other_type):
        return ["wrong type"]
    phases = (truth.phase, None) if truth.type in _PHASE_IN_THE_NAME else (truth.phase,)
    if truth.type == "stage_imbalance":
        phases = ("FORWARD", "BACKWARD", None)
    elif truth.phase is None:
        phases = (found["phase"],)
    if truth.type == "hang":
        pattern_fits = (found["pattern"] == "mismatch") == (truth.cause == "mismatch")
    else:
        pattern_fits = truth.pattern in (None, found["pattern"]) or found["type"] != truth.type
    among = ranks_of(found) or set(truth.ranks)  # such as all the ranks that hang
    undecided = found["rank"] is None and among >= set(truth.ranks)
    checks = {
        "no rank" if undecided else "wrong rank": _names_the_culprits(found, truth),
        "wrong phase" if found["phase"] else "no phase": found["phase"] in phases,
        "wrong pattern": pattern_fits,
    }
    return [mistake for mistake, right in checks.items() if not right]


def _names_the_culprits(found: dict, truth: Truth) -> bool:
    if truth.cause in ("rotating", "work_imbalance"):  # any rank may be given as the worst
        return True
    if truth.type in _OF_THE_JOB:
        return found["rank"] is None
    return ranks_of(found) == set(truth.ranks) and truth.host in (None, found["host"])


def missed_gates(scores: list[Score]) -> list[str]:
    shares = {
        f"causes are right at {group}": (
            [not each.mistakes for each in scores if each.group == group],
            least,
        )
        for group, least in LEAST_RIGHT.items()
    }
    shares[f"costs are within {COST_TOLERANCE:.0%}"] = (
        [not each.cost_missed for each in scores if each.gated and each.cost_error is not None],
        LEAST_COSTED,
    )
    shares[f"runs' net_goodput is within {NET_TOLERANCE * 100:.0f} points"] = (
        [not each.net_missed for each in scores if each.gated],
        LEAST_NET,
    )
    shares[f"findings with confidence {SURE} or more are right"] = (
        [right for each in scores for right in each.sure],
        SURE,
    )
    missed = [
        f"{sum(marks)} of {len(marks)} {words}, under {least:.0%}"
        for words, (marks, least) in shares.items()
        if marks and sum(marks) / len(marks) < least
    ]
    if alarms := sum(each.healthy and bool(each.mistakes) for each in scores):
        missed.append(f"{alarms} healthy runs have a straggler or a hang")
    if dropped := sum(each.dropped for each in scores):
        missed.append(f"{dropped} events were dropped")
    return missed
