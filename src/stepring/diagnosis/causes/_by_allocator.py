"""The CUDA allocator, which frees its cache and waits for the device when it finds no room."""

from stepring._words import counted
from stepring.diagnosis.causes._cause import Cause, Clue
from stepring.diagnosis.causes._events import Events


class AllocatorRetries(Cause):
    name, order = "allocator_retries", 70
    events = ("ALLOCATOR_RETRY",)

    def in_events(self, events: Events) -> Clue | None:
        return Clue(events.marked_s(), {"count": events.count()})

    def words(self, clue: Clue) -> str:
        return "steps in which the GPU's allocator ran out of room"

    def advice(self, clue: Clue) -> str:
        times = counted(int(clue.totals["count"]), "time")
        return (
            f"The allocator freed its cache and tried again {times}."
            " Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True against fragmentation, or use"
            " less GPU memory."
        )
