"""From a new interpreter's first line until it can record."""

import os
import statistics
import subprocess
import sys

import pytest

from support.collector import PROTOCOLS, Collector

ROUNDS = 7

TIMED = """import time
began = time.perf_counter()
{}
print(time.perf_counter() - began)
with {}("FORWARD"):
    pass
"""

STEPRING = TIMED.format("import stepring\nrecorder = stepring.start()", "recorder.span")

SDK = """from opentelemetry.exporter.otlp.proto.{}.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
provider = TracerProvider()
provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
tracer = provider.get_tracer("benchmark")"""


def milliseconds(program, variables):
    environ = os.environ | variables | {"no_proxy": "127.0.0.1"}
    environ.pop("PYTHONDONTWRITEBYTECODE", None)
    return 1e3 * float(subprocess.check_output([sys.executable, "-c", program], env=environ))


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_start(protocol, show):
    sdk = TIMED.format(SDK.format(protocol.partition("/")[0]), "tracer.start_as_current_span")
    with Collector(protocol) as collector:
        cases = [(STEPRING, {}), (STEPRING, collector.environ), (sdk, collector.environ)]
        rounds = [[milliseconds(*case) for case in cases] for _ in range(ROUNDS)]
        assert len(collector.spans) == 2 * ROUNDS
    alone, exporting, theirs = map(statistics.median, zip(*rounds, strict=True))

    show(
        f"import and start(), median of {ROUNDS}: {alone:.0f} ms with no endpoint, {exporting:.0f}"
        f" ms with {protocol}; the SDK's set-up takes {theirs:.0f} ms (gate: no longer)"
    )
    assert max(alone, exporting) <= theirs
