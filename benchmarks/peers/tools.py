"""How each tool is set up, what a span is in it, and how its spans are counted afterwards.

A tool is a generator: it sets up, yields a `Tool`, shuts down, and yields how many spans named
FORWARD it kept, or None if they are to be counted at the OTLP receiver or it keeps none. Its
docstring is printed under the table.
"""

import gzip
import json
import os
import socket
import sqlite3
import subprocess
import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import psutil


@dataclass(frozen=True)
class Tool:
    """`span` and `batch` are source, as for timeit: a wrapper would cost as much as some tools."""

    span: str | None  # follows `with`, and may use {name} and `step`
    names: dict[str, object]
    batch: str | None = None  # if a batch is not a span like the others
    flush: Callable[[], object] = lambda: None
    processes: list[int] = field(default_factory=list)  # those that work for it


def nothing(endpoint):
    """An empty block on both sides, which shows the error of the method."""
    yield Tool(None, {})
    yield None


def stepring_with_everything(endpoint):
    """Journal, OTLP over HTTP, metrics every 5 s, findings and samplers; on_full="wait"."""
    import stepring

    os.environ["OTEL_METRIC_EXPORT_INTERVAL"] = "5000"
    os.mkdir("metrics")
    with stepring.start(endpoint=endpoint, on_full="wait", metrics_textfile_dir="metrics") as it:
        (helper,) = [
            each
            for each in psutil.process_iter(["cmdline"])
            if (each.info["cmdline"] or [])[-2:] == ["stepring-flusher", it.path]
        ]
        yield Tool(
            "recorder.span({name}, step)", {"recorder": it}, flush=it.flush, processes=[helper.pid]
        )
        assert it.flush()
    psutil.wait_procs([helper], 5)  # it writes the last metrics as it ends
    (metrics,) = Path("metrics").glob("*.prom")
    assert "stepring_goodput_ratio" in metrics.read_text()
    report = stepring.open_run(it.path).report()
    assert report["events"]["dropped"] == 0
    yield sum(row["count"] for row in report["spans"] if row["name"] == "FORWARD")


def opentelemetry(endpoint):
    """Its batch processor and OTLP over HTTP; spans only."""
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    provider = TracerProvider()
    exporter = OTLPSpanExporter(f"{endpoint}/v1/traces")
    # Its default queue of 2,048 would drop spans in a tight loop.
    provider.add_span_processor(BatchSpanProcessor(exporter, max_queue_size=1 << 20))
    yield Tool(
        "tracer.start_as_current_span({name}, attributes={{'step': step}})",
        {"tracer": provider.get_tracer("benchmark")},
        flush=provider.force_flush,
    )
    provider.shutdown()
    yield None


def dftracer(endpoint):
    """Writes its compressed trace, with the step; its tracing of file I/O is off."""
    os.environ |= {"DFTRACER_ENABLE": "1", "DFTRACER_INC_METADATA": "1", "DFTRACER_DISABLE_IO": "1"}
    from dftracer.python import dft_fn, dftracer

    log = dftracer.initialize_log(logfile=os.path.abspath("dftracer/trace.pfw"))
    yield Tool("dft_fn('train', {name}, step=step)", {"dft_fn": dft_fn})
    log.finalize()
    (trace,) = Path("dftracer").glob("*.pfw.gz")
    yield gzip.decompress(trace.read_bytes()).count(b'"name":"FORWARD"')


def traceml(endpoint):
    """Manual mode, with its samplers and aggregator. It stores totals by step and name."""
    import traceml_ai
    from traceml_ai.runtime.lifecycle import get_active_runtime_handle
    from traceml_ai.utils.timing import timed_region

    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    # Not `traceml run`, whose torchrun listens on every interface.
    serve = "from traceml_ai.launcher.cli import main; main()"
    options = f"--aggregator-bind-host 127.0.0.1 --aggregator-port {port} --logs-dir traceml"
    command = [sys.executable, "-c", serve, "serve", "--run-name", "run", *options.split()]
    with subprocess.Popen(command) as aggregator:
        try:
            traceml_ai.init(
                mode="manual",
                interval=1.0,  # at its default of 2 s, 1 ms steps would overflow its queue
                logs_dir="traceml",
                session_id="run",
                aggregator_host="127.0.0.1",
                aggregator_port=port,
                connect_timeout_sec=60,
                on_missing_aggregator="raise",
            )
            yield Tool(
                "timed_region({name})",
                {"timed_region": timed_region, "trace_step": traceml_ai.trace_step},
                batch="trace_step(model)",
                processes=[aggregator.pid],
            )
            get_active_runtime_handle().stop()
        finally:
            aggregator.terminate()
    (path,) = Path("traceml").rglob("telemetry")
    with closing(sqlite3.connect(path)) as database:
        rows = database.execute("SELECT events_json FROM step_time_samples").fetchall()
    steps = [json.loads(events).get("FORWARD", {}) for (events,) in rows]
    yield sum(device["n_calls"] for step in steps for device in step.values())


def record_function(endpoint):
    """Keeps nothing, and takes no step."""
    import torch

    yield Tool("record_function({name})", {"record_function": torch.profiler.record_function})
    yield None


def record_function_profiled(endpoint):
    """Keeps spans, and no operators, in memory. Stopping and exporting are not timed."""
    import torch
    from torch._C._profiler import ProfilerActivity, RecordScope, _ExperimentalConfig

    # torch.profiler.profile would also record every operator, which no other tool here does.
    everywhere = _ExperimentalConfig(profile_all_threads=True)
    config = torch.autograd.profiler.profile(use_kineto=True, experimental_config=everywhere)
    arguments = config.config(), {ProfilerActivity.CPU}
    torch.autograd._prepare_profiler(*arguments)
    torch.autograd._enable_profiler(*arguments, {RecordScope.USER_SCOPE})
    yield next(record_function(endpoint))
    yield sum(event.name() == "FORWARD" for event in torch.autograd._disable_profiler().events())


def nvtx(endpoint):
    """Keeps nothing, since no tool such as Nsight Systems is attached."""
    from nvtx import annotate

    yield Tool("annotate({name}, payload=step)", {"annotate": annotate})
    yield None
