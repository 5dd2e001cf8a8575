"""Metrics in Prometheus's text format."""

import re
from collections.abc import Iterable
from functools import cache

from stepring._warn import warn_once
from stepring.config import require_prometheus
from stepring.live._series import RunSeries
from stepring.model import BOUNDS_S, Histogram, Point
from stepring.run import RunError

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_BOUNDS = [*(str(float(bound)) for bound in BOUNDS_S), "+Inf"]
_NOT_OF_A_NAME = re.compile(r"\W", re.ASCII)
_ESCAPES = str.maketrans({"\\": r"\\", "\n": r"\n", '"': r"\""})


def exposition(runs: Iterable[RunSeries]) -> bytes:
    """The body of a scrape. A run that cannot be read is left out, with a warning."""
    points = []
    for run in runs:
        try:
            points += run.collect().points
        except RunError as error:
            warn_once(f"metrics {error}", f"a run has no metrics: {error}")
    return format_points(points)


def format_points(points: Iterable[Point]) -> bytes:
    """The library writes each family's heading. It takes five times as long over a sample."""
    require_prometheus()
    from prometheus_client.utils import floatToGoString

    number = cache(floatToGoString)
    label = cache(_label)
    families: dict[str, dict[str, str]] = {}  # the heading under "#", and the lines by their labels
    for point in points:
        name, value = point.name, point.value
        if (lines := families.get(name)) is None:
            lines = families[name] = {"#": _heading(name, *point.kind_and_help)}
        pairs = list(map(label, sorted(point.labels.items())))
        if (labels := f"{{{','.join(pairs)}}}" if pairs else "") in lines:
            continue  # a copy of a run has the same job_name
        if not isinstance(value, Histogram):
            lines[labels] = f"{name}{labels} {number(value)}\n"
            continue
        at = sum(key < "le" for key in point.labels)
        before = ",".join([*pairs[:at], 'le="'])
        after = ",".join(['"', *pairs[at:]])
        buckets = [
            f"{name}_bucket{{{before}{bound}{after}}} {number(count)}\n"
            for bound, count in zip(_BOUNDS, value.up_to, strict=True)
        ]
        lines[labels] = (
            f"{''.join(buckets)}{name}_count{labels} {number(value.up_to[-1])}\n"
            f"{name}_sum{labels} {number(value.total_s)}\n"
        )
    return b"".join("".join(lines.values()).encode() for lines in families.values())


def _label(pair: tuple[str, str]) -> str:
    key, text = pair
    escaped = text.encode(errors="replace").decode().translate(_ESCAPES)
    return f'{_NOT_OF_A_NAME.sub("_", key)}="{escaped}"'


def _heading(name: str, kind: str, text: str) -> str:
    from prometheus_client import CollectorRegistry, Metric, generate_latest
    from prometheus_client.registry import Collector

    class Family(Collector):
        def collect(self) -> Iterable[Metric]:
            return [Metric(name.removesuffix("_total"), text, kind)]

    registry = CollectorRegistry()  # the default one belongs to the training script
    registry.register(Family())
    return generate_latest(registry).decode()
