"""A GPU that was slowed for power or for heat."""

from collections.abc import Mapping

from stepring._words import percent
from stepring.diagnosis.causes._cause import Cause, Clue
from stepring.diagnosis.detectors import Subject
from stepring.model import SECOND

_ON_DEVICE = ("BATCH", "FORWARD", "BACKWARD", "OPTIMIZER")


class Throttling(Cause):
    name, order = "throttling", 80

    def in_symptoms(self, symptoms: Mapping[str, float], subject: Subject) -> Clue | None:
        if "throttling" not in symptoms or subject.phase not in _ON_DEVICE:
            return None
        seconds = (subject.end_ns - subject.start_ns) / SECOND
        return Clue(symptoms["throttling"] * seconds, details=symptoms)

    def words(self, clue: Clue) -> str:
        return "a throttled GPU"

    def advice(self, clue: Clue) -> str:
        heat = f", at {clue.details['heat']:.0f} °C" if "heat" in clue.details else ""
        share = percent(float(clue.details["throttling"]))
        return (
            f"Its GPU was slowed for {share} of the time{heat}."
            " Check its cooling and its power limit, or replace the host."
        )
