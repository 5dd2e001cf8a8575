"""A collector for millions of items."""

import numpy as np
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from support.collector import Accept, Collector


class Tally(Collector):
    """Keeps only the ids of spans and the number of log records."""

    def __init__(self):
        self.log_count = 0
        self._span_ids = []
        super().__init__()

    def span_ids(self):
        return np.frombuffer(b"".join(self._span_ids), np.uint64)

    def _receive(self, signal, body, headers, peer):
        if signal == "traces":
            for group in ExportTraceServiceRequest.FromString(body).resource_spans:
                for scope in group.scope_spans:
                    self._span_ids.append(b"".join([span.span_id for span in scope.spans]))
        elif signal == "logs":
            groups = ExportLogsServiceRequest.FromString(body).resource_logs
            count = sum(len(scope.log_records) for group in groups for scope in group.scope_logs)
            with self._lock:
                self.log_count += count
        return Accept()
