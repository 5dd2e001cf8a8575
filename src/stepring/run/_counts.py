"""Counts a run's events: those that were recorded, and each kind that was lost or amiss."""

import contextlib
import glob
import json
import os
from collections import Counter

from stepring.run._reader import RunState

IMPORT_NOTES = "import.json"  # counts of what was amiss in the lines that a run was made from
_EVENT_COUNTS = ("doubled", "out_of_order", "bad_records", "cut_off")
_DOUBTS = {
    "misdated": "The imported times are dated before 2000. If they were in another unit than their"
    " format's, every time here is wrong by that factor.",
    "no_fetches": "The trace has no fetch events, so its waits for input cannot be told from work,"
    " and goodput may be far off. Trace the loader as dataloader/fetch.iter.",
}
IMPORT_COUNTS = (*_EVENT_COUNTS, *_DOUBTS)
_LONGEST_CURSOR = 4096
# If any of these is not 0, events are absent from the record.
GAPS = ("dropped", "damaged", "missing", "trimmed", "skipped_bytes", "bad_records", "cut_off")
_FLAWS = ("bad_names", "bad_steps", "bad_attributes", "excess_names", "unpaired", "out_of_order")


def count_events(run_path: str, state: RunState) -> dict[str, int]:
    counts = Counter(dict.fromkeys(("recorded", *GAPS, *_FLAWS, "rejected", "doubled"), 0))
    counts["skipped_bytes"] = state.unreadable_bytes
    rejected, notes = _rejected(run_path), import_notes(run_path)
    for process in state.use.processes:
        facts = process.facts
        counts.update(facts["losses"], recorded=facts["events"], rejected=rejected[process.stream])
        if not process.running:  # or it is a write under way
            counts["skipped_bytes"] += facts["trailing_bytes"]
    counts.update({kind: notes.get(kind, 0) for kind in _EVENT_COUNTS})
    return dict(counts)


def import_notes(run_path: str) -> dict[str, int]:
    try:
        with open(os.path.join(run_path, IMPORT_NOTES), "rb") as file:
            notes = json.loads(file.read(_LONGEST_CURSOR))
        return {key: count for key, count in notes.items() if type(count) is int}
    except (OSError, ValueError, AttributeError, RecursionError):
        return {}


def import_doubts(run_path: str) -> list[str]:
    notes = import_notes(run_path)
    return [words for kind, words in _DOUBTS.items() if notes.get(kind)]


def _rejected(run_path: str) -> Counter[str]:
    """What export could not deliver of each stream, by the cursors that it has stored."""
    counts: Counter[str] = Counter()
    for name in glob.glob("export/*/*.json", root_dir=run_path):
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
            with open(os.path.join(run_path, name), "rb") as file:
                cursor = json.loads(file.read(_LONGEST_CURSOR))
            if cursor["version"] == 1 and type(cursor["rejected"]) is int:
                counts[os.path.basename(name).rsplit(".", 2)[0]] += max(cursor["rejected"], 0)
    return counts
