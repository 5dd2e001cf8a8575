"""Judges a report by the loop's own clock."""

import re
from collections import Counter
from dataclasses import dataclass, field

from benchmarks.gates import aligned
from benchmarks.loops.habits import TABLES, Plan

TOLERANCE = 0.05  # of the loop's wall time, for each bucket
MOST_UNSURE = 0.1
# Wary is right, with a note of doubt. Unsure is not right, but a note says that it may not be.
OUTCOMES = ("right", "wary", "unsure", "wrong", "harmed")

# The buckets that are right for each kind of work.
_BUCKETS = {
    **{each: {each} for each in ("productive", "input", "validation", "checkpoint", "other")},
    "validation in train mode": {"validation"},
    "unhooked input": {"input", "other"},
    "chore": {"other"},
    "rollout": {"other"},
    "generation": {"productive", "other"},  # of the samples that its own batch trains on
}
# A note excuses only what it is about: these kinds of work may then be in this bucket.
_EXCUSES = {
    r"validation.* may be rollouts": ({"rollout", "generation"}, "validation"),
    r"train mode.* if they are validation": ({"validation in train mode"}, "other"),
    r"could not be attributed.* upper bound": (
        {"unhooked input", "chore", "rollout"},
        "productive",
    ),
}
_ABOUT_THREADS = r"several threads"
# Neither a doubt nor an excuse: it says where the time was put, and that must be right.
_ABOUT_GAPS = r"could not be attributed.* counts as other"


@dataclass
class Score:
    plan: Plan
    outcome: str
    misses: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def score(plan, truths, outside_s, report):
    notes = [*report["diagnosis"]["notes"]]
    said = "\n".join(notes).lower()
    excuses = [excuse for words, excuse in _EXCUSES.items() if re.search(words, said)]
    threads = re.search(_ABOUT_THREADS, said)
    if not (misses := _misses(truths, outside_s, report, [])):
        return Score(plan, "wary" if excuses or threads else "right", [], notes)
    unexcused = _misses(truths, outside_s, report, excuses)
    if not unexcused or (threads and len(truths) > 1):
        return Score(plan, "unsure", misses, notes)
    return Score(plan, "wrong", unexcused, notes)


def _misses(truths, outside_s, report, excuses):
    def total(name):
        return sum(getattr(each, name) for each in truths)

    counts = Counter({each["name"]: each["count"] for each in report["spans"]})
    validations = total("validations")
    wanted = {
        "BATCH": {total("batches")},
        "VALIDATION": {validations, total("validation_passes")},
        "CHECKPOINT": {total("checkpoints")},
    }
    done = {kind for each in truths for kind in each.before + each.seconds}
    excused = {bucket for kinds, bucket in excuses if kinds & done}
    if ("validation" if counts["VALIDATION"] > validations else "other") in excused:
        del wanted["VALIDATION"]
    misses = [
        f"{counts[name]} {name} for {min(right)}"
        for name, right in wanted.items()
        if counts[name] not in right
    ]
    # The buckets follow one thread, which may be any that trained.
    times = (_missed_times(each, outside_s, report, excuses) for each in truths)
    return misses + min(times, key=len)


def _missed_times(truth, outside_s, report, excuses):
    least, most, doubted = Counter(), Counter(startup=outside_s, other=outside_s), Counter()
    for account, early in ((truth.before, {"startup"}), (truth.seconds, set())):
        for kind, seconds in account.items():
            right = _BUCKETS[kind] | early
            excused = {bucket for kinds, bucket in excuses if kind in kinds} - right
            most.update(dict.fromkeys(right, seconds))
            doubted.update(dict.fromkeys(excused, seconds))
            if len(right | excused) == 1:
                least.update(dict.fromkeys(right, seconds))
    # No more than the report owns up to.
    owned_s = sum(each["cost_s"] for each in report["findings"] if "unattributed" in each["type"])
    doubted["productive"] = min(doubted["productive"], owned_s)
    most.update(doubted)

    got = dict(report["time_s"])
    got["productive"] += got.pop("warmup")  # a part of the first batch
    wall_s = truth.before.total() + truth.seconds.total()
    nearest = {name: min(max(seconds, least[name]), most[name]) for name, seconds in got.items()}
    return [
        f"{name} {got[name]:.2f} s for {seconds:.2f} ({error:.0%} of wall time)"
        for name, seconds in nearest.items()
        if (error := abs(got[name] - seconds) / wall_s) > TOLERANCE
    ]


def missed_gates(scores):
    counts = Counter(each.outcome for each in scores)
    counts["wary or unsure"] = counts["wary"] + counts["unsure"]
    limits = {"harmed": 0, "wrong": 0, "wary or unsure": int(MOST_UNSURE * len(scores))}
    return [
        f"{counts[outcome]} of {len(scores)} loops are {outcome}; at most {limit} may be"
        for outcome, limit in limits.items()
        if counts[outcome] > limit
    ]


def table(scores):
    """The outcomes of the loops with each habit, and of all."""
    groups = {
        f"{name}={habit}": [each for each in scores if getattr(each.plan, name) == habit]
        for name, habits in TABLES.items()
        for habit in habits
    }
    rows = [("habit", *OUTCOMES, "told of gaps")]
    for name, group in (groups | {"ALL": scores}).items():
        counts = Counter(each.outcome for each in group)
        gaps = sum(bool(re.search(_ABOUT_GAPS, "\n".join(each.notes))) for each in group)
        rows.append((name, *(str(counts[outcome]) for outcome in OUTCOMES), str(gaps)))
    return aligned(rows, "<>>>>>>")
