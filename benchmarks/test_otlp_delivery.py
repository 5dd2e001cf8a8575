"""From a program's first span until a gRPC receiver has counted its last, against the SDK."""

import threading

import pytest
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

import stepring
from benchmarks.counting_receiver import CountingReceiver
from benchmarks.gates import Gate, Work

SPANS = 500_000
SDK_SPANS = 4096


@pytest.fixture
def receiver():
    with CountingReceiver() as receiver:
        yield receiver


def delivered(name, receiver, record, flush, count):
    def loop(count):
        before = receiver.counts()["traces"]
        record(count // 2)
        assert flush()
        assert receiver.counts()["traces"] - before == count

    return Work(name, loop, count)


@pytest.fixture
def sdk_delivery(receiver):
    """Its spans have the attributes that stepring gives its own, and its queue holds them all."""
    provider = TracerProvider(shutdown_on_exit=False)
    exporter = OTLPSpanExporter(receiver.endpoint)
    provider.add_span_processor(BatchSpanProcessor(exporter, max_queue_size=SDK_SPANS))
    span = provider.get_tracer("benchmark").start_as_current_span

    thread = threading.get_native_id()

    def record(steps):
        for step in range(steps):
            attributes = {"stepring.step": step, "global_step": step, "thread.id": thread}
            with span("BATCH", attributes=attributes), span("FORWARD", attributes=attributes):
                pass

    yield delivered("SDK span, delivered", receiver, record, provider.force_flush, SDK_SPANS)
    provider.shutdown()


def test_spans_delivered(receiver, sdk_delivery, measure, monkeypatch):
    monkeypatch.setenv("OTEL_LOGS_EXPORTER", "none")  # spans alone, on both sides
    monkeypatch.setenv("OTEL_METRICS_EXPORTER", "none")
    monkeypatch.setenv("STEPRING_PAUSES", "false")  # a long collection would be one more
    with stepring.start(endpoint=receiver.endpoint, protocol="grpc", on_full="wait") as recorder:

        def record(steps):
            span = recorder.span
            for _ in range(steps):
                with span("BATCH"), span("FORWARD"):
                    pass

        work = delivered("a span, delivered", receiver, record, lambda: recorder.flush(60), SPANS)
        measure(work, Gate(sdk_delivery, 1 / 50))
