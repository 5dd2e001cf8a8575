"""The step table's further columns, operations and axes."""

import numpy as np
import pytest

import stepring
from stepring.live._follower import follow
from stepring.steps._reader import Windowing, WindowReader
from stepring.steps._table import Signal
from support.jobs import T0, Script


def tables(*signals, steps=4):
    ranks = follow("run").read().use.attempts[0].ranks
    reader = WindowReader("run", 1, Windowing(steps=steps, warmup=2), signals, lambda _: False)
    reader.follow(list(ranks.values()))
    return list(reader.closed(0, more_ranks=False))


def train(rank, steps=range(10), failing=None):
    """A step takes 1 s. It has two microbatches, and a collection inside the first's transfer."""
    with Script("run", 0, rank) as script:
        script.emit(0, "RANK_LAYOUT", dp=rank // 2, pp=rank % 2)
        for step in steps:
            script.emit(step, "BATCH_START", step)
            for microbatch, at in enumerate((step, step + 0.5)):
                script.emit(at, "FORWARD_START", microbatch=microbatch)
                script.emit(at + 0.2, "FORWARD_END")
                script.emit(at + 0.2, "COMM_START", op=("send", "recv")[rank % 2], bytes=step)
                if microbatch == 0:
                    script.span("GC", at + 0.25, at + 0.25 + rank / 100)
                script.emit(at + 0.4, "COMM_END")
            if step % 2:
                script.emit(step + 0.95, "METRICS", loss=step / 10)
            script.emit(step + 1, "BATCH_END", status="failed" if step == failing else "ok")
        script.end(steps[-1] + 1)


def test_a_signal_is_a_column_by_step_and_rank():
    for rank in range(4):
        train(rank)
    first, second = tables(
        Signal("GC", "gc_s", overlay=True),
        Signal("COMM", "calls", "count"),
        Signal("COMM", "bytes", "sum", "bytes"),
        Signal("METRICS", "loss", "last", "loss"),
    )
    assert first.columns["gc_s"] == pytest.approx(np.tile([0, 0.01, 0.02, 0.03], (4, 1)))
    assert (second.columns["calls"] == 2).all()
    assert second.columns["bytes"][:, 3].tolist() == [12, 14, 16, 18]
    assert first.columns["loss"][:, 0] == pytest.approx([np.nan, 0.3, np.nan, 0.5], nan_ok=True)
    assert {name: each.tolist() for name, each in second.axes.items()} == {
        "dp": [0, 0, 1, 1],
        "pp": [0, 1, 0, 1],
    }


@pytest.mark.parametrize("overlay", [True, False])
def test_an_overlay_takes_no_time_from_the_phase_under_it(overlay):
    with Script("run", 0) as script:
        for step in range(6):
            script.emit(step, "BATCH_START", step)
            script.span("GC", step + 0.2, step + 0.5)
            script.emit(step + 1, "BATCH_END")
    (table,) = tables(Signal("GC", overlay=overlay))
    assert (table.phase("GC") is None) == overlay
    assert table.seconds[table.phase("BATCH")] == pytest.approx(1 if overlay else 0.7)


def test_pauses_change_no_phase_or_bucket_and_are_no_progress():
    def read(name, pausing):
        with Script(name, 0) as script:
            for step in range(6):
                if pausing:  # between batches, and told before the wait that began earlier
                    script.emit(step + 0.05, "GC_START", generation=2)
                    script.emit(step + 0.15, "GC_END")
                script.span("DATA", step + 0.1, step + 0.2)
                if pausing:
                    script.emit(step + 0.2, "COMPILE_START", function="f")
                    script.emit(step + 0.3, "COMPILE_END")
                script.span("BATCH", step + 0.3, step + 1)
            if pausing:
                script.emit(7, "SHORT_GC", count=9, seconds=0.01)
                script.emit(8, "COMPILE_START", function="f")
            script.end(9)
        ranks = follow(name).read().use.attempts[0].ranks
        signals = [Signal("GC", "gc_s")]
        reader = WindowReader(name, 1, Windowing(steps=4, warmup=2), signals, lambda _: False)
        reader.follow(list(ranks.values()))
        (table,) = reader.closed(0, more_ranks=False)
        assert table.columns["gc_s"] == pytest.approx(0.1 * pausing)
        buckets = stepring.open_run(name).report()["time_s"]
        return table.phases, table.seconds.tolist(), buckets, reader.native.positions()

    assert read("paused", True) == read("plain", False)


def test_each_rank_has_its_operations_in_order_and_a_failed_step_has_none():
    train(1, failing=3)
    train(0)
    table, _ = tables(Signal("FORWARD"), Signal("COMM"))
    operations, rows = table.operations, table.operations.rows
    own = (rows["place"] == 1) & (rows["step"] == 2)
    assert [operations.texts[name] for name in rows["name"][own]] == ["FORWARD", "COMM"] * 2
    assert (rows["start_ns"][own] - T0) / 1e9 == pytest.approx([4, 4.2, 4.5, 4.7])
    assert (rows["end_ns"][own] - T0) / 1e9 == pytest.approx([4.2, 4.4, 4.7, 4.9])
    assert operations.values("microbatch")[own][::2].tolist() == [0, 1]
    assert (operations.text_numbers("op")[own][1::2] == operations.number_of("recv")).all()
    assert np.bincount(rows["step"][rows["place"] == 1]).tolist() == [4, 0, 4, 4]
