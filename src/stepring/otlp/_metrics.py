"""Encodes metrics as an OTLP export request, with no protobuf runtime.

The field numbers are those of opentelemetry/proto/metrics/v1/metrics.proto.
"""

import os
import struct
from collections import defaultdict
from itertools import pairwise

from stepring.model import BOUNDS_S, Collection, Histogram, Point
from stepring.otlp._encoding import attributes, fixed, nested, number, request, text

_CUMULATIVE = number(2, 2)
_MONOTONIC = number(3, 1)
# For each kind: its field in Metric, and what follows its points.
_KINDS = {
    "gauge": (5, b""),
    "counter": (7, _CUMULATIVE + _MONOTONIC),
    "histogram": (9, _CUMULATIVE),
}


def encode_metrics(collection: Collection, now_ns: int) -> tuple[bytes, int]:
    """The request, and how many metrics it has."""
    by_name: dict[str, list[Point]] = defaultdict(list)
    for point in collection.points:
        by_name[point.name].append(point)
    now = fixed(3, "Q", now_ns)
    since = fixed(2, "Q", min(max(collection.start_ns, 0), now_ns))

    metrics = []
    for name, points in by_name.items():
        kind, description = points[0].kind_and_help
        field, properties = _KINDS[kind]
        times = now if kind == "gauge" else since + now
        data = b"".join(nested(1, times + _point(point)) for point in points)
        # No unit: Prometheus's translation would add it to the name.
        metrics.append(text(1, name) + text(2, description) + nested(field, data + properties))
    # Prometheus makes `instance` of this. A process's id would start new series at each restart.
    instance = {"service.instance.id": collection.resource.get("host.name") or os.uname().nodename}
    return request(collection.resource | instance, metrics), len(metrics)


def _point(point: Point) -> bytes:
    value = point.value
    if not isinstance(value, Histogram):
        return fixed(4, "d", value) + attributes(7, point.labels)
    counts = [high - low for low, high in pairwise([0, *value.up_to])]
    return (
        fixed(4, "Q", value.up_to[-1])
        + fixed(5, "d", value.total_s)
        + nested(6, struct.pack(f"<{len(counts)}Q", *counts))
        + nested(7, struct.pack(f"<{len(BOUNDS_S)}d", *BOUNDS_S))
        + attributes(9, point.labels)
    )
