"""Times work in turn with its yardsticks, and prints one table.

A new benchmark is a test that gives `measure` a `Work` and its `Gate`s. One that does not fit
that table gives its lines to `show`.
"""

import os
import time

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

import stepring
from benchmarks.gates import Verdict, Work, table

ROUNDS = 15

_VERDICTS = pytest.StashKey[list[Verdict]]()
_FIGURES = pytest.StashKey[list[str]]()


def pytest_configure(config):
    config.option.dist = "no"  # pytest-benchmark turns itself off at the tests' --dist=loadfile


def pytest_terminal_summary(terminalreporter, config):
    if verdicts := config.stash.get(_VERDICTS, []):
        terminalreporter.section(f"gates: best of {ROUNDS} rounds, loop included")
        for line in table(verdicts):
            terminalreporter.line(line)
    if figures := config.stash.get(_FIGURES, []):
        terminalreporter.section("figures")
        for line in figures:
            terminalreporter.line(line)


@pytest.fixture(autouse=True)
def _default_settings(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("STEPRING_", "OTEL_")):
            monkeypatch.delenv(name)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def show(request):
    """`show(*lines)` prints them at the end of the run."""
    return lambda *lines: request.config.stash.setdefault(_FIGURES, []).extend(lines)


@pytest.fixture
def measure(benchmark, request):
    """`measure(work, *gates, over=None)` fails if a gate is missed.

    The cost of `over` is taken off the work's. It returns how many operations the work did.
    """

    def measure(work, *gates, over=None):
        yardstick_costs = [[] for _ in gates]
        baseline_costs = []

        def time_the_others():
            for gate, costs in zip(gates, yardstick_costs, strict=True):
                costs.append(gate.yardstick.time_one())
            baseline_costs.append(over.time_one() if over else 0)

        benchmark.pedantic(lambda: work.loop(work.count), setup=time_the_others, rounds=ROUNDS)
        costs = [seconds * 1e9 / work.count for seconds in benchmark.stats.stats.data]
        verdicts = [
            Verdict(work.name, gate, costs, others, baseline_costs)
            for gate, others in zip(gates, yardstick_costs, strict=True)
        ]
        request.config.stash.setdefault(_VERDICTS, []).extend(verdicts)
        benchmark.extra_info["ratios"] = {each.gate.yardstick.name: each.ratio for each in verdicts}
        if missed := [verdict for verdict in verdicts if not verdict.met]:
            pytest.fail("\n".join(table(missed)), pytrace=False)
        return ROUNDS * work.count

    return measure


@pytest.fixture
def recorder():
    """A recorder that loses nothing, so that a cost cannot be that of dropping an event."""
    with stepring.start(on_full="wait") as recorder:
        yield recorder


@pytest.fixture
def journalled(recorder):
    """`journalled()` checks that the journal has all that was recorded, and gives its report.

    Collections come when they will, so their spans are left out. They still count as events.
    """

    def journalled():
        before = recorder.stats()["recorded"]
        assert recorder.flush(60)
        report = stepring.open_run(recorder.path).report()
        assert before <= report["events"]["recorded"] <= recorder.stats()["recorded"]
        assert report["events"]["dropped"] == 0
        return report | {"spans": [row for row in report["spans"] if row["name"] != "GC"]}

    return journalled


@pytest.fixture
def clock_call():
    def loop(count):
        now = time.perf_counter_ns
        for _ in range(count):
            now()

    return Work("perf_counter_ns()", loop, 500_000)


class _Counter(SpanExporter):
    """Neither encodes nor sends, so this is the least that an SDK span can cost."""

    spans = 0

    def export(self, spans):
        self.spans += len(spans)
        return SpanExportResult.SUCCESS


@pytest.fixture
def sdk_span():
    exporter = _Counter()
    provider = TracerProvider(shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(exporter))
    tracer = provider.get_tracer("benchmark")

    def loop(count):
        before = exporter.spans
        for step in range(count):
            with tracer.start_as_current_span("FORWARD", attributes={"step": step}):
                pass
        provider.force_flush()  # or its thread would take the GIL during the next measurement
        assert exporter.spans - before == count

    yield Work("SDK span", loop, 2000)
    provider.shutdown()
