"""Metrics in Prometheus's text format."""

from collections.abc import Iterable

from stepring._warn import warn_once
from stepring.config import require_prometheus
from stepring.live._series import RunSeries
from stepring.model import BOUNDS_S, Histogram, Point
from stepring.run import RunError

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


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
    require_prometheus()
    from prometheus_client import CollectorRegistry, Metric, generate_latest
    from prometheus_client.registry import Collector

    families: dict[str, Metric] = {}
    seen = set()
    for point in points:
        name, value = point.name, point.value
        labels = {key: text.encode(errors="replace").decode() for key, text in point.labels.items()}
        if (series := (name, *labels.items())) in seen:  # a copy of a run has the same job_name
            continue
        seen.add(series)
        if name not in families:
            kind, text = point.kind_and_help
            families[name] = Metric(name.removesuffix("_total"), text, kind)
        family = families[name]
        if isinstance(value, Histogram):
            bounds = [*(str(float(bound)) for bound in BOUNDS_S), "+Inf"]
            for bound, count in zip(bounds, value.up_to, strict=True):
                family.add_sample(f"{name}_bucket", labels | {"le": bound}, count)
            family.add_sample(f"{name}_count", labels, value.up_to[-1])
            family.add_sample(f"{name}_sum", labels, value.total_s)
        else:
            family.add_sample(name, labels, value)

    class Families(Collector):
        def collect(self) -> Iterable[Metric]:
            return families.values()

    registry = CollectorRegistry()  # the default one belongs to the training script
    registry.register(Families())
    return generate_latest(registry)
