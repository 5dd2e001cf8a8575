"""Python's garbage collector."""

import numpy as np

from stepring._words import counted, duration
from stepring.diagnosis.causes._cause import Cause, Clue
from stepring.diagnosis.causes._events import Events


class GarbageCollection(Cause):
    name, order = "gc", 20
    events = ("GC", "SHORT_GC")
    ends_by_itself = True

    def in_events(self, events: Events) -> Clue | None:
        if not len(seconds := events.seconds()):
            return None
        generations = events.numbers("generation")
        longest = generations[(seconds * np.isfinite(generations)).argmax()]
        details = {"generation": longest} if np.isfinite(longest) else {}
        return Clue(events.explained_s(), {"count": events.count(), "s": seconds.sum()}, details)

    def words(self, clue: Clue) -> str:
        return "garbage collection"

    def advice(self, clue: Clue) -> str:
        count, generation = int(clue.totals["count"]), clue.details.get("generation")
        which = "" if generation is None else f", the longest of generation {generation:.0f}"
        return (
            f"{counted(count, 'collection')} took {duration(clue.totals['s'])}{which}. Call"
            " gc.freeze() once the model and the data are loaded. Or call gc.disable(), and then"
            " gc.collect() at the same step on every rank."
        )
