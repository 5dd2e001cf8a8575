"""Throughput and readings, in words."""

from collections.abc import Iterator

from stepring._words import percent, plain, rate
from stepring.model.report import Logged, Report

_MOST_READINGS = 6


def work_sentences(report: Report) -> Iterator[str]:
    work = report.throughput
    rates = [
        f"{rate(per_s)} {name} a second"
        for name, per_s in (("tokens", work.tokens_per_s), ("samples", work.samples_per_s))
        if per_s is not None
    ]
    if work.mfu is not None:
        rates.append(f"MFU {percent(work.mfu)}")
    if rates:
        yield f"{', '.join(rates)}{' (counted from shapes)' * bool(work.inferred)}."
    for name, reading in list(report.readings.items())[:_MOST_READINGS]:
        yield f"{plain(name)}: {_course(reading)}."
    if len(report.readings) > _MOST_READINGS:
        yield f"There are {len(report.readings) - _MOST_READINGS:,} more readings."
    yield from map(plain, work.notes)


def _course(reading: Logged) -> str:
    first, last = ("not finite" if x is None else f"{x:.4g}" for x in (reading.first, reading.last))
    words = f"{first} at first, {last} at last"
    if reading.min is not None and f"{reading.min:.4g}" not in (first, last):
        words += f", {reading.min:.4g} at its least"
    if reading.first_nonfinite_step is not None:
        words += f"; first not finite at step {reading.first_nonfinite_step:,}"
    return words
