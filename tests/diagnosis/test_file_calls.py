"""`small_io` and `metadata_io`, from DFTracer's POSIX events and the kernel's counts."""

import pytest

import stepring
from stepring.cli._files import import_files
from stepring.serve._zeromq_store import TraceStore
from support.jobs import Script
from support.samples import Meter
from support.traces import CURRENT, Tracer, save

MIB = 1 << 20
STEPS = 63  # of which 3 are the warm-up
TINY = [("open", 0.01, 3), *[("read", 0.01, 4096)] * 8, ("close", 0.01, 0)]
OPENS = [("open64", 0.04, 3), ("__xstat64", 0.04, 0), ("pread", 0.02, 8 * MIB)]
LARGE = [("open", 0.001, 3), *[("pread", 0.001, 512)] * 8, ("pread", 0.091, 64 * MIB)]


def call(tracer, at, calls, category="POSIX"):
    for name, seconds, result in calls:
        known = {} if result is None else {"ret": result}
        tracer.span(category, name, at, at + seconds, **known)
        at += seconds


def job(calls, *, wait=0.1, workers=0, saves=(), category="POSIX"):
    """Each batch takes 0.1 s, and so do the calls. Workers make them without a break."""
    rank = Tracer(10)
    loaders = [Tracer(20 + number, ppid=10) for number in range(workers)]
    at = 1.0
    for _ in range(STEPS):
        if not workers:
            call(rank, at, calls, category)
        rank.span(*CURRENT["DATA"], at, at + wait)
        rank.span(*CURRENT["BATCH"], at + wait, at + wait + 0.1)
        at += wait + 0.1
        if saves:
            call(rank, at, saves)
            rank.span(*CURRENT["CHECKPOINT"], at, at + 0.1)
            at += 0.1
    for loader in loaders:
        for tenth in range(10, round(at * 10)):
            call(loader, tenth / 10, calls)
            loader.span("reader", "get_sample", tenth / 10, tenth / 10 + 0.1)
    return rank, *loaders


def found(report):
    wanted = ("small_io", "metadata_io")
    return {(f["type"], f["phase"]): f["cost_s"] for f in report["findings"] if f["type"] in wanted}


def imported(tracers):
    save("in/trace-0-of-1.pfw", *(each.end(30) for each in tracers))
    import_files(["in"], "run")
    return found(stepring.open_run("run").report())


@pytest.mark.parametrize(
    ("calls", "options", "kind", "phase", "cost_s"),
    [
        (TINY, {}, "small_io", "DATA", 60 * 0.08),
        (OPENS, {}, "metadata_io", "DATA", 60 * 0.08),
        # Without these calls the workers would keep up, so they account for all the wait.
        (TINY, {"workers": 4, "wait": 0.05}, "small_io", "DATA", 60 * 0.05),
        (LARGE, {"saves": [("write", 0.005, 100)] * 18}, "small_io", "CHECKPOINT", 60 * 0.09),
    ],
)
def test_calls_that_training_waited_for_are_found_with_their_cost(
    calls, options, kind, phase, cost_s
):
    assert imported(job(calls, **options)) == {(kind, phase): pytest.approx(cost_s, rel=0.03)}


@pytest.mark.parametrize(
    ("calls", "options"),
    [
        pytest.param(LARGE, {}, id="most calls are small, but take little time"),
        pytest.param(TINY, {"workers": 4, "wait": 0.001}, id="workers hide small reads"),
        pytest.param(OPENS, {"workers": 4, "wait": 0.001}, id="workers hide opens"),
        pytest.param([("read", 0.01, None)] * 10, {}, id="the trace has no sizes"),
        pytest.param(TINY, {"category": "reader"}, id="the spans only have such names"),
    ],
)
def test_other_calls_are_no_finding(calls, options):
    assert imported(job(calls, **options)) == {}


def test_a_streaming_workers_calls_are_written_by_the_time_that_its_ranks_steps_are():
    store = TraceStore("run", 1, 64 * MIB)
    for tracer in job(TINY, workers=2, wait=0.05):
        store.add("\n".join(tracer.lines).encode(), now=0)
    store.save(now=1)  # long before the end of the hold
    costs = found(stepring.open_run("run").report())
    assert costs == {("small_io", "DATA"): pytest.approx(60 * 0.05, rel=0.03)}


@pytest.mark.parametrize(
    ("calls_a_second", "size", "wait", "is_found"),
    [
        (300_000, 64, 0.1, True),
        (2_000, 64, 0.1, False),  # as a loader's pipes might make
        (300_000, 64, 0.005, False),
        (300_000, 64 << 10, 0.1, False),
    ],
)
def test_the_kernels_counts_tell_only_of_a_flood_of_small_reads_that_training_waits_for(
    calls_a_second, size, wait, is_found
):
    with Script("run", 0, **{"host.name": "a"}) as rank, Meter("run") as meter:
        for step in range(STEPS):
            at = step * (wait + 0.1)
            rank.span("DATA", at, at + wait)
            rank.span("BATCH", at + wait, at + wait + 0.1, step)
        rank.end(14)
        for at in range(15):
            calls = at * calls_a_second
            meter.rank(at, rank_read_calls=calls, rank_read_call_bytes=calls * size)
    expected = {("small_io", "DATA"): pytest.approx(12 * 0.3, rel=0.03)} if is_found else {}
    assert found(stepring.open_run("run").report()) == expected
