"""What a great many events cost: in time, in drops and on disk."""

import shutil
import time
from pathlib import Path
from statistics import median

import pytest

import stepring
from benchmarks.gates import Work

MILLION = 1_000_000
SLICES = 20

pytestmark = pytest.mark.timeout(900)


@pytest.fixture(autouse=True)
def _no_journal_left(tmp_path):
    yield
    shutil.rmtree(tmp_path)


def emit(recorder, steps):
    for step in steps:
        recorder.emit("TICK", step)


def bytes_in(path):
    return sum(file.stat().st_size for file in Path(path).rglob("*") if file.is_file())


def test_last_million_costs_what_the_first_did(recorder, journalled, clock_call, show):
    def clock_reads_an_event(first):
        """The median slice of a million events, against that of the yardstick between them."""
        size = MILLION // SLICES
        yardstick = Work(clock_call.name, clock_call.loop, size)
        costs, yardstick_costs = [], []
        for start in range(first, first + MILLION, size):
            work = Work("emit", lambda count, at=start: emit(recorder, range(at, at + count)), size)
            costs.append(work.time_one())
            yardstick_costs.append(yardstick.time_one())
        return median(costs) / median(yardstick_costs)

    before = recorder.stats()["recorded"]
    first = clock_reads_an_event(0)
    emit(recorder, range(MILLION, 99 * MILLION))
    last = clock_reads_an_event(99 * MILLION)

    show(
        f"Of 100 million events, the first million cost {first:.2f} clock reads each and the last"
        f" {last:.2f}: {last / first - 1:+.1%} (gate 10%)"
    )
    assert journalled()["events"]["recorded"] >= before + 100 * MILLION
    assert last / first <= 1.1


def test_tight_loop_with_default_settings_drops_nothing(show):
    with stepring.start() as recorder:
        cost = Work("emit", lambda count: emit(recorder, range(count)), 10 * MILLION).time_one()
    events = stepring.open_run(recorder.path).report()["events"]
    size = bytes_in(recorder.path) / events["recorded"]

    show(
        f"A tight loop of 10 million events, {1e3 / cost:.0f} million a second:"
        f" {events['dropped']:,} dropped, {size:.2f} bytes an event on disk (gates 0 and 8)"
    )
    assert events["dropped"] == 0
    assert events["recorded"] >= 10 * MILLION + 2  # with PROCESS_START and PROCESS_END
    assert size <= 8


def test_journal_at_its_bound(show):
    """Folding is slower than draining, so it sets the most that a full journal can take."""
    bound_mb = 128  # the least whose segments are as large as the default's

    def spans(count):
        for step in range(count):
            with recorder.span("BATCH", step):
                pass

    with stepring.start(on_full="wait", max_journal_mb=bound_mb) as recorder:
        made = 0
        while bytes_in(recorder.path) < (bound_mb - 16) << 20:
            spans(MILLION)
            made += MILLION
        spans(3 * MILLION)
        longest = 0
        began = time.perf_counter()
        for _ in range(1000):
            longest = max(longest, Work("spans", spans, 10_000).time_one() * 10_000)
        rate = 20 * MILLION / (time.perf_counter() - began)
    report = stepring.open_run(recorder.path).report()

    show(
        f"At its bound, the journal takes {rate / MILLION:.0f} million events a second, and a fold"
        f" holds up a writer that has filled its ring for {longest / 1e6:.0f} ms at the most"
    )
    counts = {row["name"]: row["count"] for row in report["spans"]}
    assert counts["BATCH"] == made + 13 * MILLION
    assert bytes_in(recorder.path) <= bound_mb << 20
