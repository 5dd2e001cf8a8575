"""One table of stepring and its peers: what a span costs, and what five cost a training step."""

import json
import os
import subprocess
import sys
from collections import Counter
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import pytest

from benchmarks.gates import aligned
from benchmarks.peers import tools, worker
from support.collector import Collector

pytestmark = pytest.mark.timeout(900)


class Peer(NamedTuple):
    label: str
    tool: str  # in peers/tools.py
    calls: int  # enough for eight threads to interrupt each other
    sends: bool = False
    keeps: bool = False
    may_lose: int = 0  # of the spans that it keeps

    @property
    def records(self):
        return self.sends or self.keeps


STEPRING = Peer("stepring, everything on", "stepring_with_everything", 400_000, True, True)
PEERS = [
    Peer("OpenTelemetry SDK, OTLP", "opentelemetry", 40_000, sends=True),
    Peer("DFTracer", "dftracer", 80_000, keeps=True),
    Peer("TraceML", "traceml", 80_000, keeps=True, may_lose=10),
    Peer("record_function, profiled", "record_function_profiled", 80_000, keeps=True),
    Peer("record_function, no profiler", "record_function", 80_000),
    Peer("NVTX, no profiler", "nvtx", 400_000),
    Peer("nothing (the control)", "nothing", 400_000),
]


class Tally(Counter):
    """Takes the place of a collector's list of requests, which would hold gigabytes."""

    def append(self, request):
        self[request.signal] += 1
        if request.signal == "traces":
            for group in request.message.resource_spans:
                for scope in group.scope_spans:
                    self.update(span.name for span in scope.spans)


def run(peer, measure, size, parent):
    """Measure in a new process, and check that every span was recorded."""
    directory = parent / f"{peer.tool}-{measure}"
    directory.mkdir()
    root = str(Path(__file__).parents[1])
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("STEPRING_", "OTEL_"))}
    with Collector() as collector:
        received = collector.requests = Tally()
        arguments = [peer.tool, measure, str(size), collector.endpoint]
        process = subprocess.run(
            [sys.executable, "-m", worker.__name__, *arguments],
            cwd=directory,
            env=inherited | {"PYTHONPATH": root, "no_proxy": "127.0.0.1"},
            capture_output=True,
            text=True,
        )
        assert process.returncode == 0, process.stdout + process.stderr
        result = json.loads((directory / "result.json").read_text())
        assert received["FORWARD"] == (result["made"] if peer.sends else 0), peer.label
        kept = pytest.approx(result["made"], abs=peer.may_lose) if peer.keeps else None
        assert result["kept"] == kept, peer.label
        assert peer is not STEPRING or (received["logs"] and received["metrics"])
    return result


def row(peer, calls, steps):
    return (
        peer.label,
        "yes" if peer.records else "no",
        *(f"{nanoseconds:,.0f}" for nanoseconds in calls["percentiles"]),
        f"{steps['step_s'] * 1e3:.2f}",
        f"{whole_cost(steps):+.2%} ± {steps['error']:.2%}",
        f"{steps['slowdown']:+.2%}",
        f"{steps['background']:.2%}",
    )


def whole_cost(steps):
    """The slowdown if there were no spare core for the background work."""
    return steps["slowdown"] + steps["background"]


@pytest.fixture(scope="module")
def width():
    return worker.width_for_step()


@pytest.fixture(scope="module")
def own_steps(width, tmp_path_factory):
    return run(STEPRING, "steps", width, tmp_path_factory.mktemp("own"))


def test_the_whole_cost_of_a_step(own_steps, show):
    show(
        f"With everything on, a step of {own_steps['step_s'] * 1e3:.2f} ms with five spans costs"
        f" {whole_cost(own_steps):.2%} ± {own_steps['error']:.2%} more in all:",
        f"  {own_steps['slowdown']:+.2%} on the training thread, and"
        f" {own_steps['background']:.2%} in the background.",
    )
    assert own_steps["background"] > 0, "the flusher's time was not counted"
    assert whole_cost(own_steps) <= 0.01


def test_beside_the_peers(width, own_steps, tmp_path, show):
    if missing := [name for name in ("dftracer", "nvtx", "traceml_ai") if not find_spec(name)]:
        pytest.fail(f"no {', '.join(missing)}: pip install -r benchmarks/peers/requirements.txt")
    results = {STEPRING: (run(STEPRING, "calls", STEPRING.calls, tmp_path), own_steps)}
    results |= {
        peer: (run(peer, "calls", peer.calls, tmp_path), run(peer, "steps", width, tmp_path))
        for peer in PEERS
    }
    percentiles = [f"{p} x{threads}" for threads in worker.THREADS for p in ("p50", "p99", "p99.9")]
    rows = [("", "records", *percentiles, "step ms", "whole cost", "thread", "background")]
    rows += [row(peer, *result) for peer, result in results.items()]
    show("Nanoseconds a span with 1 and 8 threads, and a training step with five spans:")
    show(*aligned(rows, "<<" + ">" * 10))
    show(*(f"  {peer.label}: {getattr(tools, peer.tool).__doc__}" for peer in results))
    show(
        "  The clock's own cost is taken off each span. With 8 threads, a tail includes waits for",
        "  the GIL. The whole cost is the training thread's slowdown, with its 95% interval, plus",
        "  the CPU time of the tool's other threads and processes, without the OTLP receiver.",
    )

    calls, steps = results[STEPRING]
    for peer in filter(lambda peer: peer.records, PEERS):
        assert calls["percentiles"][0] < results[peer][0]["percentiles"][0] / 10, peer.label
        assert whole_cost(steps) < whole_cost(results[peer][1]), peer.label
