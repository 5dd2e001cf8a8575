"""Encodes metrics as an OTLP export request, with no protobuf runtime.

The field numbers are those of opentelemetry/proto/metrics/v1/metrics.proto.
"""

import struct
from collections import defaultdict
from collections.abc import Mapping
from itertools import pairwise

from stepring._version import VERSION
from stepring.export._series import BOUNDS_S, Collection, Histogram, Point
from stepring.export._wire import _BYTES, _FIXED64, _VARINT, _varint

_CUMULATIVE = bytes((2 << 3 | _VARINT, 2))
_MONOTONIC = bytes((3 << 3 | _VARINT, 1))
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
    now = _fixed(3, "Q", now_ns)
    since = _fixed(2, "Q", min(max(collection.start_ns, 0), now_ns))

    scope = [_nested(1, _text(1, "stepring") + _text(2, VERSION))]
    for name, points in by_name.items():
        kind, description = points[0].kind_and_help
        field, properties = _KINDS[kind]
        times = now if kind == "gauge" else since + now
        data = b"".join(_nested(1, times + _point(point)) for point in points)
        # No unit: Prometheus's translation would add it to the name.
        metric = _text(1, name) + _text(2, description) + _nested(field, data + properties)
        scope.append(_nested(2, metric))
    resource = _nested(1, _attributes(1, collection.resource))
    return _nested(1, resource + _nested(2, b"".join(scope))), len(by_name)


def _point(point: Point) -> bytes:
    value = point.value
    if not isinstance(value, Histogram):
        return _fixed(4, "d", value) + _attributes(7, point.labels)
    counts = [high - low for low, high in pairwise([0, *value.up_to])]
    return (
        _fixed(4, "Q", value.up_to[-1])
        + _fixed(5, "d", value.total_s)
        + _nested(6, struct.pack(f"<{len(counts)}Q", *counts))
        + _nested(7, struct.pack(f"<{len(BOUNDS_S)}d", *BOUNDS_S))
        + _attributes(9, point.labels)
    )


def _attributes(field: int, attributes: Mapping[str, str]) -> bytes:
    return b"".join(
        _nested(field, _text(1, key) + _nested(2, _text(1, value)))
        for key, value in attributes.items()
    )


def _fixed(field: int, code: str, value: float) -> bytes:
    return struct.pack(f"<B{code}", field << 3 | _FIXED64, value)


def _text(field: int, text: str) -> bytes:
    return _nested(field, text.encode(errors="replace"))


def _nested(field: int, content: bytes) -> bytes:
    return _varint(field << 3 | _BYTES) + _varint(len(content)) + content
