"""Says why a job is slow or stuck: detectors measure, and rules judge."""

from stepring.diagnosis._attempt import Activity, Observer, Settings
from stepring.diagnosis._diagnosis import Diagnosed, Diagnosis
from stepring.diagnosis._facts import Fact
from stepring.diagnosis.detectors import SCOPES, Standing
from stepring.diagnosis.rules import RuleSet, load_rules

__all__ = [
    "SCOPES",
    "Activity",
    "Diagnosed",
    "Diagnosis",
    "Fact",
    "Observer",
    "RuleSet",
    "Settings",
    "Standing",
    "load_rules",
]
