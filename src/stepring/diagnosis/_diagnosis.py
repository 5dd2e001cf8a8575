"""Says why a job is slow or stuck, from as much of it as has been written. docs/findings.md."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from stepring._words import counted, ranges
from stepring.diagnosis._attempt import Activity, AttemptDiagnosis, Observer, Settings
from stepring.diagnosis._parallelism import ReplayTotals
from stepring.diagnosis._unattributed import unattributed_notes
from stepring.diagnosis.detectors import SHORTEST_HANG_S, Standing, standings
from stepring.model import (
    HOST_LOOP,
    UNFOLLOWED_THREAD,
    UNSURE_VALIDATION,
    UNUSED_FORWARD,
)
from stepring.model.report import HANG, Claim, Coverage, Finding, Parallelism
from stepring.run import Use, clock_notes, import_doubts, reading_journal, stack_notes

MOST_FINDINGS = 100

# What the hooks for plain PyTorch record where they cannot tell.
_DOUBTS = {
    UNSURE_VALIDATION: "Some validation had no DataLoader of its own, so it may be rollouts or"
    " other inference. To be sure, put the real one in a VALIDATION span.",
    UNUSED_FORWARD: "Some calls of a model in train mode fed no backward pass. They count as other"
    " time, as INFERENCE or a skipped batch. If they are validation, call eval() first.",
    UNFOLLOWED_THREAD: "Several threads trained at once, and one at a time is followed, so batches"
    " are missing and times may be wrong. Give each training a process of its own.",
}


class Diagnosed(NamedTuple):
    findings: tuple[Finding, ...]
    coverage: Coverage
    activity: Mapping[int, Activity]  # by running rank
    parallelism: Parallelism | None
    claims: tuple[Claim, ...]  # of all findings, even those that are left out

    @property
    def calm_s(self) -> float:
        """Every rank is moving, so no hang can be due sooner."""
        ages = [each.phase_age_s for each in self.activity.values()]
        known = [age for age in ages if age is not None]
        return SHORTEST_HANG_S - max(known) if known and known == ages else 0.0


class Diagnosis:
    """Follows one use of a run. For one thread at a time."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._attempts: list[AttemptDiagnosis] = []

    def update(self, use: Use, observer: Observer | None = None) -> Diagnosed:
        attempts = self._attempts
        del attempts[len(use.attempts) :]
        findings: list[Finding] = []
        with reading_journal():
            for index, attempt in enumerate(use.attempts):
                if index == len(attempts) or not attempts[index].follow(attempt):
                    attempts[index : index + 1] = [
                        AttemptDiagnosis(self._settings, index + 1, attempt)
                    ]
                    attempts[index].follow(attempt)
                attempts[index].file_calls.follow([*attempt.ranks.values(), *use.others])
                findings += attempts[index].update(attempt, len(use.attempts), observer)

        latest = max((each.attempt for each in findings), default=0)
        rules = {rule.id: rule for rule in self._settings.rules.rules}
        findings = [f for f in findings if f.attempt == latest or not rules[f.rule].overall]
        findings.sort(key=lambda f: (not f.ongoing, f.type != HANG, -f.cost_s))
        seen = {rules[each.rule].scope for each in findings}
        late = tuple(sorted({rank for each in attempts for rank in each.reader.late}))
        dead = tuple(sorted({rank for each in attempts for rank in each.reader.dead}))
        unseen = attempts[-1].unseen if attempts else ()
        blind_spots = attempts[-1].blind_spots.items() if attempts else {}.items()
        notes = [note for scopes, note in blind_spots if note and seen.isdisjoint(scopes)]
        as_other = any(HOST_LOOP in each.lead.facts["single_events"] for each in use.attempts)
        notes += unattributed_notes(findings, as_other=as_other)
        notes += _about_ranks(late, dead, unseen)
        notes += self._about_steps(use)
        if left_out := findings[MOST_FINDINGS:]:
            notes.append(f"{counted(len(left_out), 'cheaper finding')} are left out.")
        coverage = Coverage(
            windows=sum(each.reader.count for each in attempts),
            steps=sum(each.reader.steps for each in attempts),
            late_ranks=late,
            dead_ranks=dead,
            unseen_ranks=unseen,
            device_time=any(each.device_time for each in attempts),
            notes=tuple(notes),
            gaps_productive=not as_other,
        )
        activity = dict(attempts[-1].activity()) if attempts else {}
        claims = tuple(claim for each in attempts for claim in each.claims)
        kept = tuple(findings[:MOST_FINDINGS])
        return Diagnosed(kept, coverage, activity, self._parallelism(), claims)

    def standings(self) -> Mapping[int, Standing]:
        """Of the latest attempt's ranks, as of the last update."""
        return standings(self._attempts[-1].reader)

    def _parallelism(self) -> Parallelism | None:
        if not (attempts := [each for each in self._attempts if each.communicates]):
            return None
        axes = attempts[-1].reader.axes()
        layout = {axis: int(coordinates.max()) + 1 for axis, coordinates in axes.items()}
        totals = sum((each.replayed for each in attempts), ReplayTotals())
        if not totals.ideal_s:
            return Parallelism(layout, None, None, None)
        slowdown = totals.real_s / totals.ideal_s
        return Parallelism(layout, slowdown, totals.communication_s, totals.bubble_s)

    def _about_steps(self, use: Use) -> Iterator[str]:
        if (
            self._attempts
            and self._attempts[-1].communicates
            and (why := self._attempts[-1].unplayed)
        ):
            yield f"The job's latest steps could not be replayed, since {why}."
        if uneven := sorted({rank for each in self._attempts for rank in each.reader.uneven}):
            yield (
                f"Inputs are uneven: rank{'s' * (len(uneven) > 1)} {ranges(uneven)[:200]} ran out"
                " first and waited. Steps are matched by time, and numbered as on the busiest rank."
            )
        if spoilt := sum(each.reader.spoilt_steps for each in self._attempts):
            yield f"Lost events kept {counted(spoilt, 'step')} out of the analysis."
        ranks = [process for attempt in use.attempts for process in attempt.ranks.values()]
        if any(each.first_step is not None for process in ranks for each in process.replaced):
            yield "Steps before a rank's exec are in the totals, but were not analysed."
        if any(process.left_by_exec for process in ranks):
            yield "A rank's record ends at an exec, so how its next program ended is unknown."
        seen = {name for each in ranks for name in each.facts["single_events"]}
        yield from (note for name, note in _DOUBTS.items() if name in seen)
        yield from stack_notes(ranks)
        yield from clock_notes(use)
        yield from import_doubts(self._settings.run_path)


def _about_ranks(*late_dead_and_unseen: tuple[int, ...]) -> Iterator[str]:
    notes = (
        "Some windows were analysed without {}, whose steps came too late.",
        "The last steps were analysed without {}, which had ended.",
        "Nothing has been seen of {}.",
    )
    for note, ranks in zip(notes, late_dead_and_unseen, strict=True):
        if ranks:
            yield note.format(f"rank{'s' * (len(ranks) > 1)} {ranges(ranks)[:200]}")
