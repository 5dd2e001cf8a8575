"""What is done with the official protobuf classes."""

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue

from stepring.otlp import _messages

SIGNALS = {
    "logs": (ExportLogsServiceRequest, "logs", "log_records", "event_name"),
    "traces": (ExportTraceServiceRequest, "spans", "spans", "name"),
    "metrics": (ExportMetricsServiceRequest, "metrics", "metrics", "name"),
}


@pytest.mark.parametrize("signal", SIGNALS)
def test_a_request_is_split_at_any_item_and_leaves_no_empty_group(signal):
    kind, noun, items, name = SIGNALS[signal]
    places = {"a": "11", "b": "11", "c": "12", "d": "23", "e": "23"}  # the resource and the scope

    def request(letters):
        resources = {}
        for letter in letters:
            resource, scope = places[letter]
            resources.setdefault(resource, {}).setdefault(scope, []).append({name: letter})
        groups = [
            {
                "schema_url": resource,
                f"scope_{noun}": [{"schema_url": key, items: each} for key, each in scopes.items()],
            }
            for resource, scopes in resources.items()
        ]
        return kind(**{f"resource_{noun}": groups}).SerializeToString()

    for cut in range(6):
        halves = request("abcde"[:cut]), request("abcde"[cut:])
        assert _messages.split_request(signal, request("abcde"), cut) == halves


def test_an_answer_that_is_not_protobuf_reads_as_empty():
    assert _messages.partial_success(b"OK") == (0, "")
    assert _messages.status_message(b"Bad Gateway") == ""
    assert _messages.status_retry_delay(b"\xff") is None


@pytest.mark.parametrize(
    ("value", "field"),
    [
        ("bad\udcff", {"string_value": "bad?"}),
        (1 << 63, {"string_value": str(1 << 63)}),
        (-1 << 63, {"int_value": -1 << 63}),
        ([], {"array_value": {}}),
    ],
)
def test_awkward_values_are_encoded(value, field):
    _messages.set_value(encoded := AnyValue(), value)
    assert encoded == AnyValue(**field)
