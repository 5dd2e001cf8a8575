"""Counts the validation or saving that one rank does for the job, while the lead rank waits."""

from stepring.model import OK
from stepring.run import Attempt, Process

BUCKET_OF = {"VALIDATION": "validation", "CHECKPOINT": "checkpoint"}
_NO_WAIT = {"startup", "restart", "reprocessing", "detection", "downtime", *BUCKET_OF.values()}


def rank_that_does(attempt: Attempt, name: str) -> Process:
    """The lead, unless a rank that trains has far more such spans. An evaluator holds nobody up."""
    lead = attempt.lead
    begun = sum(sum(_counts(each, name)) for each in lead.programs)
    begun += name in lead.facts["last"]["open_spans"]
    busiest = max(
        (each for each in attempt.ranks.values() if "BATCH" in each.facts["spans"]),
        key=lambda each: (_counts(each, name)[OK], -each.rank),
        default=lead,
    )
    return busiest if _counts(busiest, name)[OK] > 2 * begun else lead


def _counts(process: Process, name: str) -> tuple[int, ...]:
    """By status."""
    found = process.facts["spans"].get(name)
    return tuple(found[0]) if found else (0,)


def take_over(time: dict[str, int], theirs: dict[str, int], bucket: str) -> None:
    """Give the lead's `bucket` another rank's time, from where the lead has more than that rank."""
    wanted = theirs.get(bucket, 0) - time[bucket]
    sources = [each for each in time if each not in _NO_WAIT]
    surplus = {each: max(time[each] - theirs.get(each, 0), 0) for each in sources}
    # The other rank may have waited for the lead's own work likewise, which hides a surplus.
    for limits in (surplus, time):
        for each in sorted(sources, key=surplus.__getitem__, reverse=True):
            moved = max(min(wanted, limits[each]), 0)
            time[each] -= moved
            time[bucket] += moved
            wanted -= moved
