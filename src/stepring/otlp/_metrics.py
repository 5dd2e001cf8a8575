"""Encodes metrics as an OTLP export request."""

import os
from itertools import pairwise

from stepring.model import BOUNDS_S, Collection, Histogram
from stepring.otlp._messages import add_attributes, set_scope, utf8


def encode_metrics(collection: Collection, now_ns: int) -> tuple[bytes, int]:
    """The request, and how many metrics it has. Requests may be concatenated."""
    from opentelemetry.proto.metrics.v1 import metrics_pb2

    request = metrics_pb2.MetricsData()  # the same fields as an export request
    group = request.resource_metrics.add()
    # Prometheus makes `instance` of this. A process's id would start new series at each restart.
    instance = {"service.instance.id": collection.resource.get("host.name") or os.uname().nodename}
    add_attributes(group.resource.attributes, collection.resource | instance)
    scope = group.scope_metrics.add()
    set_scope(scope.scope)

    cumulative = metrics_pb2.AGGREGATION_TEMPORALITY_CUMULATIVE
    start_ns = min(max(collection.start_ns, 0), now_ns)
    metrics: dict[str, metrics_pb2.Metric] = {}
    for point in collection.points:
        kind, description = point.kind_and_help
        if point.name not in metrics:  # no unit: Prometheus's translation would add it to the name
            metrics[point.name] = scope.metrics.add(name=point.name, description=utf8(description))
        metric, value = metrics[point.name], point.value
        added: metrics_pb2.HistogramDataPoint | metrics_pb2.NumberDataPoint
        if isinstance(value, Histogram):
            metric.histogram.aggregation_temporality = cumulative
            added = metric.histogram.data_points.add(
                start_time_unix_nano=start_ns,
                count=value.up_to[-1],
                sum=value.total_s,
                bucket_counts=[high - low for low, high in pairwise([0, *value.up_to])],
                explicit_bounds=BOUNDS_S,
            )
        elif kind == "counter":
            metric.sum.aggregation_temporality, metric.sum.is_monotonic = cumulative, True
            added = metric.sum.data_points.add(start_time_unix_nano=start_ns, as_double=value)
        else:
            added = metric.gauge.data_points.add(as_double=value)
        added.time_unix_nano = now_ns
        add_attributes(added.attributes, point.labels)
    return request.SerializeToString(), len(metrics)
