"""Real training processes, through the ring, the flusher and the journal, to a collector."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support.collector import PROTOCOLS, Certificates, Collector, Hang
from support.servers import rotel

STEPS = 3
TRAINER = f"""
import sys
import stepring

with stepring.start(run="job", shutdown_timeout=20) as recorder:
    for item in recorder.iterate(range({STEPS})):
        with recorder.span("BATCH"):
            with recorder.span("FORWARD", layer="dense"):
                pass
            with recorder.span("BACKWARD"):
                pass
    recorder.emit("LR_CHANGED", lr=0.5)
print("grpc" in sys.modules)
"""


def launch(script, environ):
    return subprocess.Popen(
        [sys.executable, "-c", script],
        env=os.environ | {"OTEL_METRICS_EXPORTER": "none"} | environ,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def train(environ, ranks=1):
    """Run the trainer on each rank, and return whether any of them imported grpc."""
    processes = [launch(TRAINER, environ | {"RANK": str(rank)}) for rank in range(ranks)]
    outputs = [process.communicate() for process in processes]
    assert [process.returncode for process in processes] == [0] * ranks, outputs
    assert [errors for _, errors in outputs] == [""] * ranks
    return any(output.strip() != "False" for output, _ in outputs)


def spans_named(collector, name):
    spans = [span for span in collector.spans if span.name == name]
    return {
        (span.resource["stepring.rank"], span.attributes["stepring.step"]): span for span in spans
    }


def check_correlation(collector, ranks):
    batches = spans_named(collector, "BATCH")
    assert set(batches) == {(rank, step) for rank in range(ranks) for step in range(STEPS)}
    assert len({span.span_id for span in collector.spans}) == len(collector.spans)
    assert {resource["stepring.run"] for resource in collector.resources} == {"job"}
    assert len({resource["service.instance.id"] for resource in collector.resources}) == ranks

    assert len({batch.trace_id for batch in batches.values()}) == STEPS
    for (_, step), batch in batches.items():
        assert batch.trace_id == batches[0, step].trace_id
        assert batch.parent_span_id == b""

    for name in ("FORWARD", "BACKWARD"):
        children = spans_named(collector, name)
        assert set(children) == set(batches)
        for key, child in children.items():
            batch = batches[key]
            assert (child.trace_id, child.parent_span_id) == (batch.trace_id, batch.span_id)
            assert batch.start_time_unix_nano <= child.start_time_unix_nano
            assert child.start_time_unix_nano <= child.end_time_unix_nano
            assert child.end_time_unix_nano <= batch.end_time_unix_nano

    for span in collector.spans:
        assert (len(span.trace_id), len(span.span_id)) == (16, 8)
        assert abs(span.start_time_unix_nano / 1e9 - time.time()) < 120
        own = [log for log in collector.logs if log.span_id == span.span_id]
        edges = [log for log in own if log.name in (f"{span.name}_START", f"{span.name}_END")]
        assert [(log.body, log.trace_id, log.time_unix_nano) for log in edges] == [
            (f"{span.name}_START", span.trace_id, span.start_time_unix_nano),
            (f"{span.name}_END", span.trace_id, span.end_time_unix_nano),
        ]

    changes = [log.attributes["lr"] for log in collector.logs if log.name == "LR_CHANGED"]
    assert changes == [0.5] * ranks


@pytest.mark.parametrize("flusher", ["process", "inline"])
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_two_ranks_arrive_correlated_by_the_time_they_exit(protocol, flusher):
    with Collector(protocol) as collector:
        imported_grpc = train(collector.environ | {"STEPRING_FLUSHER": flusher}, ranks=2)
        check_correlation(collector, ranks=2)
    assert imported_grpc == ((protocol, flusher) == ("grpc", "inline"))


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_standard_variables_reach_the_wire_and_secrets_reach_no_file(protocol, tmp_path):
    with Collector(protocol, tls=Certificates(tmp_path), mutual_tls=True) as collector:
        settings = {
            "OTEL_EXPORTER_OTLP_COMPRESSION": "gzip",
            "OTEL_EXPORTER_OTLP_HEADERS": "Authorization=Bearer%20hunter2==",
            "OTEL_RESOURCE_ATTRIBUTES": "team=vision",
            "OTEL_SERVICE_NAME": "resnet",
        }
        train(collector.environ | settings)
        check_correlation(collector, ranks=1)
    for request in collector.requests:
        assert request.headers["authorization"] == "Bearer hunter2=="
        assert protocol == "grpc" or request.headers["content-encoding"] == "gzip"
    (resource,) = collector.resources
    assert (resource["team"], resource["service.name"]) == ("vision", "resnet")
    files = [path for path in Path("stepring-runs").rglob("*") if path.is_file()]
    assert files
    assert not [path for path in files if b"hunter2" in path.read_bytes()]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_hanging_collector_changes_neither_the_exit_nor_its_code(protocol):
    script = (
        "import stepring, time\n"
        "stepring.start(flusher='inline', shutdown_timeout=0.7).emit('EVENT')\n"
        "print(time.monotonic())\n"
        "raise SystemExit(3)"
    )
    with Collector(protocol) as collector:
        collector.default = Hang()
        process = launch(script, collector.environ | {"OTEL_METRICS_EXPORTER": "otlp"})
        output, errors = process.communicate()
        assert time.monotonic() - float(output) < 0.7 + 1
        assert collector.requests
    assert process.returncode == 3
    (warning,) = errors.splitlines()
    assert warning.startswith("stepring: ")


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_an_independent_collector_takes_and_forwards_it_all(protocol):
    with Collector() as collector, rotel(collector, protocol) as endpoint:
        train({"STEPRING_ENDPOINT": endpoint, "STEPRING_PROTOCOL": protocol}, ranks=2)

        def has_everything():
            names = [log.name for log in collector.logs]
            ends = sum(name.endswith("_END") for name in names)
            return names.count("PROCESS_END") == 2 and len(collector.spans) == ends - 2

        collector.wait_for(has_everything)
        check_correlation(collector, ranks=2)
