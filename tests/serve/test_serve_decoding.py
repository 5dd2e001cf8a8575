"""The server's own reader of OTLP, against protobuf's."""

import random

import pytest
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from stepring import _core
from stepring._ids import digest
from stepring.serve._batches import read_request
from stepring.serve._limits import RefusalError
from support.jobs import T0
from support.serving import hyperpod_request, nested

SIGNALS = pytest.mark.parametrize("kind", [ExportLogsServiceRequest, ExportTraceServiceRequest])


def we_take(kind, body):
    if kind is ExportTraceServiceRequest:
        return _core.is_traces_request(body)
    try:
        read_request(body)
    except RefusalError:
        return False
    return True


def protobuf_takes(kind, body):
    try:
        kind.FromString(body)
    except DecodeError:
        return False
    return True


def in_each_field(message, content, outer=()):
    """A request for each text, bytes or message of the schema, with `content` in it."""
    for field in message.fields:
        if field.message_type or field.cpp_type == FieldDescriptor.CPPTYPE_STRING:
            yield nested(field.number, content)
        if field.message_type and field not in outer:
            for inner in in_each_field(field.message_type, content, (*outer, field)):
                yield nested(field.number, inner)


@SIGNALS
@pytest.mark.parametrize("content", [b"\xff", b"ok", b"\xed\xa0\x80", b"\x08\x01", b"\x7b\x7c"])
def test_each_field_of_the_schema_is_checked_as_protobuf_checks_it(kind, content):
    bodies = list(in_each_field(kind.DESCRIPTOR, content))
    assert len(bodies) > 100
    assert [body for body in bodies if we_take(kind, body) != protobuf_takes(kind, body)] == []


@SIGNALS
def test_damaged_requests_are_refused_just_when_protobuf_refuses_them(kind):
    rng, refused = random.Random(0), 0
    bodies = list(in_each_field(kind.DESCRIPTOR, b"\x78\x81\x01\x7b\x7d1234\x7c"))
    for _ in range(10_000):
        body = bytearray(rng.choice(bodies))
        for _ in range(rng.randint(1, 2)):
            body[rng.randrange(len(body))] = rng.randrange(256)
        taken = we_take(kind, bytes(body))
        assert taken == protobuf_takes(kind, bytes(body)), body
        refused += not taken
    assert 1000 < refused < 9900


@SIGNALS
def test_values_may_nest_as_deep_as_protobuf_lets_them(kind):
    value, verdicts = b"", set()
    for _ in range(60):
        value = nested(5, nested(1, value))
        body = nested(1, nested(1, nested(1, nested(2, value))))
        verdicts.add((we_take(kind, body), protobuf_takes(kind, body)))
    assert verdicts == {(True, True), (False, False)}


@pytest.mark.parametrize(
    ("given", "span_id"),
    [
        ("00000000000000aB", 0xAB),
        (1234567890123456, 0x1234567890123456),
        ("", 0),
        (7, int(digest("7")[:16], 16)),
        ("0x000000000000ab", int(digest("0x000000000000ab")[:16], 16)),
    ],
)
def test_a_span_id_is_its_hex_digits_or_else_a_hash(given, span_id):
    body = hyperpod_request((1, "DATA_START", {"span_id": given, "global_step": 3, "ok": True}))
    assert read_request(body).record(0) == (T0 + 10**9, "DATA_START", 3, {"ok": True}, 0, span_id)
