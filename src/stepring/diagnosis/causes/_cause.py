"""What a cause is."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

from stepring.diagnosis.causes._counters import Counters
from stepring.diagnosis.causes._events import Events
from stepring.diagnosis.detectors import Subject


class Clue(NamedTuple):
    """How much of a loss one signal explains, and the figures for its sentences."""

    seconds: float
    totals: Mapping[str, float] = {}  # added up over a finding
    details: Mapping[str, float | str] = {}  # taken from its largest clue that has them


class Cause(ABC):
    """It looks at the culprit's events, its host's counters or its devices. It keeps no state."""

    name: ClassVar[str]
    # Of two that each explain most of a loss, the lower is named, since it brings the other about.
    order: ClassVar[int]
    events: ClassVar[tuple[str, ...]] = ()  # spans, or single events that may have `seconds`
    metrics: ClassVar[tuple[str, ...]] = ()
    ends_by_itself: ClassVar[bool] = False  # so a hang in it is in doubt

    def in_events(self, events: Events) -> Clue | None:
        """Is given those of its `events`."""
        return None

    def in_counters(self, counters: Counters) -> Clue | None:
        return None

    def in_symptoms(self, symptoms: Mapping[str, float], subject: Subject) -> Clue | None:
        """Is given those of the culprit's devices, by kind."""
        return None

    @abstractmethod
    def words(self, clue: Clue) -> str:
        """Goes on from "80% of that time went to"."""

    @abstractmethod
    def advice(self, clue: Clue) -> str:
        """What to do about it."""
