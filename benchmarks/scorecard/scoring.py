"""Marks each run's findings against its truth."""

from dataclasses import dataclass
from pathlib import Path

import stepring
from benchmarks.scorecard.truth import HEALTHY, Truth, load_truth

LEAST_DELAY = 0.2  # in steps
COST_TOLERANCE = 0.15
LEAST_SHARE = 0.95

# Every fault is in one group, and counts in the total. Only the first is gated.
GROUPS = EASY, IN_BACKWARD, SMALL = "the easy cases", "in BACKWARD", "under a fifth of a step"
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

    @property
    def healthy(self) -> bool:
        return self.truth.cause == HEALTHY

    @property
    def group(self) -> str:
        if self.healthy:
            return HEALTHY
        if self.truth.delay < LEAST_DELAY:
            return SMALL
        # There a rank that is slow and one that waits for its gradients look alike.
        hidden = self.truth.phase == "BACKWARD" and self.truth.type not in _OF_THE_JOB
        return IN_BACKWARD if hidden else EASY

    @property
    def gated(self) -> bool:
        return self.group in (HEALTHY, EASY)

    @property
    def outcome(self) -> str:
        if not (mistakes := set(self.mistakes)):
            return RIGHT
        if mistakes == {"nothing found"}:
            return SILENT
        return VAGUE if mistakes <= {"no rank", "no phase"} else WRONG

    @property
    def mistakes(self) -> list[str]:
        truth = self.truth
        if self.healthy:
            alarms = any(finding["type"] in _ALARMS for finding in self.findings)
            return ["false alarm"] if alarms else []
        if all(finding["type"] == _ALL_IS_WELL for finding in self.findings):
            return ["nothing found"]
        found = self.findings[0]
        if found["type"] != truth.type:
            return ["wrong type"]
        phases = (truth.phase, None) if truth.type in _PHASE_IN_THE_NAME else (truth.phase,)
        among = ranks_of(found) or set(truth.ranks)  # such as all the ranks that hang
        undecided = found["rank"] is None and among >= set(truth.ranks)
        checks = {
            "no rank" if undecided else "wrong rank": _names_the_culprits(found, truth),
            "wrong phase" if found["phase"] else "no phase": found["phase"] in phases,
            "wrong pattern": truth.pattern in (None, found["pattern"]),
        }
        return [mistake for mistake, right in checks.items() if not right]

    @property
    def cost_error(self) -> float | None:
        """As a share of the true loss. Only the right finding has a cost to compare."""
        if self.healthy or self.mistakes:
            return None
        return self.findings[0]["cost_s"] / self.truth.loss_s - 1

    @property
    def cost_missed(self) -> bool:
        return self.cost_error is not None and abs(self.cost_error) > COST_TOLERANCE

    @property
    def remarks(self) -> list[str]:
        """Flaws that no gate counts."""
        truth, remarks = self.truth, []
        if self.healthy or self.mistakes:
            return remarks
        if truth.type in ("stall", "hang") and self.findings[0]["step"] != truth.steps[0]:
            remarks.append("wrong step")
        if truth.cause != "rotating" and any(
            finding["type"] in _ALARMS and not ranks_of(finding) <= set(truth.ranks)
            for finding in self.findings[1:]
        ):
            remarks.append("an innocent rank is blamed too")
        return remarks


def score(run: Path) -> Score:
    report = stepring.open_run(run).report()
    findings = sorted(report["findings"], key=lambda f: (f["type"] != "hang", -f["cost_s"]))
    return Score(run.name, load_truth(run), findings, report["events"]["dropped"])


def ranks_of(finding: dict) -> set[int]:
    return {finding["rank"], *finding["ranks"]} - {None}


def _names_the_culprits(found: dict, truth: Truth) -> bool:
    if truth.cause == "rotating":  # every rank has its turn, so any may be given as the worst
        return True
    if truth.type in _OF_THE_JOB:
        return found["rank"] is None
    if truth.host is not None:
        return found["host"] == truth.host and ranks_of(found) == set(truth.ranks)
    return [found["rank"]] == truth.ranks


def missed_gates(scores: list[Score]) -> list[str]:
    faulty = [each for each in scores if each.gated and not each.healthy]
    right = [each for each in faulty if not each.mistakes]
    costed = sum(not each.cost_missed for each in right)
    alarms = sum(each.healthy and bool(each.mistakes) for each in scores)
    dropped = sum(each.dropped for each in scores)
    gates = {
        f"{len(right)} of {len(faulty)} causes are right, under {LEAST_SHARE:.0%}": (
            len(right) >= LEAST_SHARE * len(faulty)
        ),
        f"{costed} of {len(right)} costs are within {COST_TOLERANCE:.0%}, under"
        f" {LEAST_SHARE:.0%}": costed >= LEAST_SHARE * len(right),
        f"{alarms} healthy runs have a straggler or a hang": not alarms,
        f"{dropped} events were dropped": not dropped,
    }
    return [words for words, met in gates.items() if not met]
