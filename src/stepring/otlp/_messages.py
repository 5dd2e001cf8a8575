"""Builds, splits and reads OTLP's messages. Events and spans are written by csrc/otlp/ instead.

The official classes are slow to load, so each function in this folder imports those that it uses.
"""

from __future__ import annotations

from collections.abc import Mapping, MutableSequence
from typing import TYPE_CHECKING, TypeVar

from stepring._version import VERSION

if TYPE_CHECKING:
    from google.protobuf.internal.containers import RepeatedCompositeFieldContainer
    from google.protobuf.message import Message
    from opentelemetry.proto.common.v1.common_pb2 import AnyValue, InstrumentationScope, KeyValue

_M = TypeVar("_M", bound="Message")

_FULL_SUCCESS = (b"", b"\n\0")  # with no `partial_success`, or an empty one as the Collector sends


def set_scope(scope: InstrumentationScope) -> None:
    scope.name, scope.version = "stepring", VERSION


def add_attributes(
    pairs: RepeatedCompositeFieldContainer[KeyValue], values: Mapping[str, object]
) -> None:
    for key, value in values.items():
        set_value(pairs.add(key=utf8(key)).value, value)


def set_value(target: AnyValue, value: object) -> None:
    if isinstance(value, bool):
        target.bool_value = value
    elif isinstance(value, int) and -1 << 63 <= value < 1 << 63:
        target.int_value = value
    elif isinstance(value, float):
        target.double_value = value
    elif isinstance(value, list | tuple):
        target.array_value.SetInParent()  # even if it is empty
        for each in value:
            set_value(target.array_value.values.add(), each)
    else:
        target.string_value = utf8(str(value))


def utf8(text: str) -> str:
    """Protobuf refuses the surrogates that stand for a name's undecodable bytes."""
    return text.encode(errors="replace").decode()


def split_request(signal: str, request: bytes, first_items: int) -> tuple[bytes, bytes]:
    """Cut a request after `first_items` items. Each item keeps its resource and scope."""
    from opentelemetry.proto.logs.v1.logs_pb2 import LogsData
    from opentelemetry.proto.metrics.v1.metrics_pb2 import MetricsData
    from opentelemetry.proto.trace.v1.trace_pb2 import TracesData

    kind = {"logs": LogsData, "traces": TracesData, "metrics": MetricsData}[signal]
    first, second = _parse(kind(), request), _parse(kind(), request)
    for resources in zip(_field(first, 1), _field(second, 1), strict=True):
        for scopes in zip(*(_field(each, 2) for each in resources), strict=True):
            head, tail = (_field(each, 2) for each in scopes)
            del head[first_items:], tail[:first_items]
            first_items -= len(head)
    for half in first, second:
        for resource in _field(half, 1):
            _drop_empty(_field(resource, 2))
        _drop_empty(_field(half, 1))
    return first.SerializeToString(), second.SerializeToString()


def partial_success(response: bytes) -> tuple[int, str]:
    """The rejected count and the message. Every signal's response has them in the same fields."""
    if response in _FULL_SUCCESS:
        return 0, ""
    from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse

    partial = _parse(ExportLogsServiceResponse(), response).partial_success
    return max(partial.rejected_log_records, 0), partial.error_message


def status_message(status: bytes) -> str:
    """The message of a google.rpc.Status."""
    if not status:
        return ""
    from google.rpc.status_pb2 import Status

    return str(_parse(Status(), status).message)


def status_retry_delay(status: bytes) -> float | None:
    """The seconds to wait, if a google.rpc.Status has RetryInfo among its details."""
    from google.rpc.status_pb2 import Status

    for detail in _parse(Status(), status).details:
        if detail.TypeName() == "google.rpc.RetryInfo":
            return retry_delay(detail.value)
    return None


def retry_delay(retry_info: bytes) -> float:
    """The seconds in a google.rpc.RetryInfo."""
    from google.rpc.error_details_pb2 import RetryInfo

    return max(float(_parse(RetryInfo(), retry_info).retry_delay.ToNanoseconds()) / 1e9, 0.0)


def _parse(message: _M, encoded: bytes) -> _M:
    """A server may answer with anything, and what is not protobuf reads as empty."""
    from google.protobuf.message import DecodeError

    try:
        message.ParseFromString(encoded)
    except (DecodeError, UnicodeDecodeError):
        message.Clear()
    return message


def _field(message: Message, number: int) -> MutableSequence[Message]:
    """In every signal, a request's 1 is its resources, whose 2 is scopes, whose 2 is items."""
    name = message.DESCRIPTOR.fields_by_number[number].name
    values: MutableSequence[Message] = getattr(message, name)
    return values


def _drop_empty(groups: MutableSequence[Message]) -> None:
    for index in reversed(range(len(groups))):
        if not _field(groups[index], 2):
            del groups[index]
