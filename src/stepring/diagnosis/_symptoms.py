"""Puts what the devices showed beside a window's steps: for the rules, and as likely causes."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from statistics import median

from stepring._words import counted, percent
from stepring.diagnosis._facts import Fact, Symptom
from stepring.diagnosis.detectors import Subject, is_of_steps
from stepring.diagnosis.rules import RuleSet
from stepring.model import OLD_NAMES, SECOND
from stepring.run import Process, Samples

Readings = Mapping[str, float]

_PEERS = 5
_THROTTLED_SHARE = 0.1
_WARM, _HOT, _HOTTER = 75, 90, 10  # °C; the last is over its peers
_LINK_ERRORS = ("link_errors", "nvidia_nvlink_errors", "nvidia_pcie_replay_counter")


def reads_devices(rules: RuleSet) -> bool:
    return not all(is_of_steps(name) for rule in rules.rules for name in rule.reads)


def with_readings(subject: Subject, samples: Samples, ranks: Mapping[int, Process]) -> Subject:
    """Its rank's readings or, if it has no rank, the highest of any."""
    readings: dict[str, float] = {}
    for process in ranks.values() if subject.rank is None else [ranks[subject.rank]]:
        for name, value in samples.during(process, subject.start_ns, subject.end_ns).items():
            readings[name] = max(readings.get(name, value), value)
    readings |= {old: readings[new] for old, new in OLD_NAMES.items() if new in readings}
    return replace(subject, metrics=readings | subject.metrics)


def with_symptoms(fact: Fact, samples: Samples, ranks: Mapping[int, Process]) -> Fact:
    """Only what sets the culprit apart: a power limit on every GPU explains no straggler."""
    subject = fact.subject
    if not fact.holds or subject.rank is None or not subject.scope.symptoms:
        return fact
    own = samples.during(ranks[subject.rank], subject.start_ns, subject.end_ns)
    if not own:
        return fact
    others = sorted(ranks.keys() - set(subject.ranks))
    peers = [
        samples.during(ranks[rank], subject.start_ns, subject.end_ns)
        for rank in others[:: len(others) // _PEERS + 1]
    ]
    seconds = max(subject.end_ns - subject.start_ns, 1) / SECOND
    return fact._replace(symptoms=tuple(_symptoms(own, list(filter(None, peers)), seconds)))


def _symptoms(own: Readings, peers: list[Readings], seconds: float) -> Iterator[Symptom]:
    throttled = _throttled_share(own, seconds)
    usual = median([_throttled_share(each, seconds) for each in peers] or [0])
    if throttled >= max(_THROTTLED_SHARE, 2 * usual):
        words = f"its GPU was throttled for {percent(throttled)} of the time"
        yield Symptom("throttling", "throttled_share", throttled, words)

    for name in ("nvidia_temperature", "amd_temperature"):
        usual = median([each[name] for each in peers if name in each] or [_HOT - _HOTTER])
        if own.get(name, 0) >= max(_WARM, usual + _HOTTER):
            yield Symptom("heat", name, own[name], f"its GPU was at {own[name]:.0f} °C")

    errors, *others = (sum(each.get(name, 0) for name in _LINK_ERRORS) for each in (own, *peers))
    if errors > 2 * median(others or [0]):  # a healthy fabric resends a few packets too
        words = f"its links had {counted(round(errors), 'error')}"
        yield Symptom("link_errors", "link_errors", errors, words)


def _throttled_share(readings: Readings, seconds: float) -> float:
    slowed_us = max(readings.get(f"nvidia_{why}_violation", 0) for why in ("power", "thermal"))
    statuses = (readings.get(f"{vendor}_throttle_status", 0) for vendor in ("nvidia", "amd"))
    return min(max(slowed_us / 1e6 / seconds, *statuses), 1)
