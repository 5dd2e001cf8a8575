"""From a journal on disk to OTLP bytes, against the SDK's encoder on spans already in memory."""

import threading

import pytest
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.trace import TracerProvider

from benchmarks.gates import Gate, Work
from stepring import _core

SPANS = 300_000
SDK_BATCH = 512  # the batch processor's default


@pytest.fixture
def sdk_encoder():
    """Its spans are like stepring's: half have a parent, and each has these three attributes."""
    tracer = TracerProvider(shutdown_on_exit=False).get_tracer("benchmark")
    batch, thread = [], threading.get_native_id()
    for step in range(SDK_BATCH // 2):
        attributes = {"stepring.step": step, "global_step": step, "thread.id": thread}
        with (
            tracer.start_as_current_span("BATCH", attributes=attributes) as outer,
            tracer.start_as_current_span("FORWARD", attributes=attributes) as inner,
        ):
            batch += (inner, outer)

    def loop(count):
        for _ in range(count // SDK_BATCH):
            encode_spans(batch).SerializeToString()

    return Work("SDK encoder", loop, 2 * SDK_BATCH)


def test_journal_to_otlp(recorder, journalled, measure, sdk_encoder):
    for _ in range(SPANS // 2):
        with recorder.span("BATCH"), recorder.span("FORWARD"):
            pass
    journalled()
    (stream,) = _core.list_streams(recorder.path)

    def loop(count):
        feed = _core.OtlpFeed(recorder.path, stream, "traces", 0)
        assert sum(items for _, items, _ in iter(feed.next, None)) == count

    measure(Work("journal to OTLP, a span", loop, SPANS), Gate(sdk_encoder, 1 / 1000))
