"""The wall time in parts, training and each loss, that add up to all of it."""

from collections.abc import Sequence
from itertools import count
from typing import NamedTuple
from xml.etree.ElementTree import Element

from stepring._words import duration
from stepring.model.report import BUCKETS, HANG, Report, loss_words
from stepring.views.html._markup import cut, tag

TRAINING, OTHER_LOSSES = "productive", ""

_COLOURED = (*BUCKETS, HANG, "straggler", "stall", "slowdown")
_SPARE_COLOURS = 4
_MOST_LOSSES = 16
_TENTHS = 1000  # of a percent, in the whole


class Part(NamedTuple):
    kind: str
    name: str
    look: str
    seconds: float


def parts_of(report: Report) -> list[Part]:
    """Training, and then the losses, the largest first."""
    losses, spare = [*report.loss_s.items()], count()
    parts = [Part(TRAINING, "training", TRAINING, report.net_s)]
    shown = min(sum(s * _TENTHS >= (report.wall_s or 0) for _, s in losses), _MOST_LOSSES)
    shown += shown == len(losses) - 1  # one alone keeps its name
    for kind, seconds in losses[:shown]:
        look = kind if kind in _COLOURED else f"loss{next(spare) % _SPARE_COLOURS}"
        parts.append(Part(kind, cut(loss_words(kind), 40), look, seconds))
    if rest := losses[shown:]:
        parts.append(Part(OTHER_LOSSES, "smaller losses", "phase-between", sum(s for _, s in rest)))
    return parts


def breakdown(report: Report) -> Element | None:
    if not report.wall_s:
        return None
    parts = [part for part in parts_of(report) if part.seconds > 0]
    whole_s, start, bars, rows = sum(part.seconds for part in parts), 0.0, [], []
    for part, tenths in zip(parts, _tenths([part.seconds for part in parts]), strict=True):
        width = 100 * part.seconds / whole_s
        bars.append(
            tag(f"rect.area.{part.look}", x=f"{start:.3f}%", width=f"{width:.3f}%", height=22)
        )
        start += width
        share = f"{tenths / 10:.1f}%" if tenths else "<0.1%"
        cells = tag("span", part.name), tag("span", duration(part.seconds)), tag("b", share)
        rows.append(tag("li", tag(f"i.{part.look}"), cells))
    return tag(
        "div",
        tag("h3", f"Where {duration(report.wall_s)} went"),
        tag("svg", bars, height=22, aria_hidden="true"),
        tag("ul", rows),
        id="losses",
    )


def _tenths(seconds: Sequence[float]) -> list[int]:
    """Shares that add up to 100.0% as they are shown: the largest remainders are rounded up.

    The first is rounded as it is everywhere else, since it is the headline's.
    """
    exact = [_TENTHS * each / sum(seconds) for each in seconds]
    tenths = [round(exact[0]), *(int(each) for each in exact[1:])]
    by_remainder = sorted(range(1, len(exact)), key=lambda i: tenths[i] - exact[i])
    for index in by_remainder[: _TENTHS - sum(tenths)]:
        tenths[index] += 1
    return tenths
