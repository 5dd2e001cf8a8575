"""What reading a run costs as it grows."""

import random

import pytest

import stepring
from stepring import _core
from stepring.goodput._ledger import FOREVER
from stepring.run._reader import RunReader
from support.jobs import Script


def write_steps(path, steps, **options):
    with Script(path, 0, **options) as script:
        for at, step in enumerate(steps, 1):
            script.span("BATCH", at, at + 0.5, step)
    return script


def timeline_of(path, script):
    timeline = _core.Timeline(str(path), script.stream, FOREVER, -1)
    timeline.update(1 << 62)
    return timeline


def test_only_a_stream_that_has_changed_gets_a_new_snapshot(tmp_path):
    still, growing, torn = (write_steps(tmp_path, range(5), rank=rank) for rank in range(3))
    reader = RunReader(str(tmp_path))
    before = reader.snapshots()
    with growing:
        growing.span("BATCH", 9, 10, 5)
    with open(tmp_path / "journal" / torn.stream / "00000000.seg", "ab") as segment:
        segment.write(b"half")
    after = reader.snapshots()
    assert after[still.stream] is before[still.stream]
    assert (before[growing.stream]["latest_step"], after[growing.stream]["latest_step"]) == (4, 5)
    assert after[torn.stream]["trailing_bytes"] == 4


@pytest.mark.parametrize("max_bytes", [1 << 30, 1 << 19], ids=["whole", "folded"])
def test_a_run_read_in_small_slices_has_the_same_report(tmp_path, monkeypatch, max_bytes):
    with write_steps(tmp_path, range(80_000), max_bytes=max_bytes) as script:
        script.end(80_001)
    whole = stepring.open_run(tmp_path).report()
    monkeypatch.setattr("stepring.run._batch._BYTES_AT_ONCE", 100)
    monkeypatch.setattr("stepring.goodput._ledger._EVENTS_AT_ONCE", 10)
    assert stepring.open_run(tmp_path).report() == whole
    assert whole["metrics"]["training_batch_count"] == 80_000
    assert (whole["folded"] is None) == (max_bytes == 1 << 30)


@pytest.mark.parametrize("seed", range(30))
def test_steps_in_any_order_and_stride_are_counted_once(tmp_path, seed):
    rng, steps = random.Random(seed), []
    for _ in range(8):
        first, stride = rng.randrange(100), rng.choice([1, 1, 2, 3, 10, 1 << 24, 1 << 30])
        steps += range(first, first + stride * rng.randrange(1, 20), stride)[:: rng.choice([1, -1])]
    timeline = timeline_of(tmp_path, write_steps(tmp_path, steps))
    assert timeline.highest_step == max(steps)
    for start in {step + offset for step in steps for offset in (0, 1)}:
        assert timeline.count_steps_from(start) == sum(step >= start for step in set(steps))


def test_strided_steps_keep_folded_totals_small_and_exact(tmp_path):
    script = write_steps(tmp_path, range(0, 4096 * 80_000, 4096), max_bytes=1 << 19)
    assert (tmp_path / "journal" / script.stream / "totals").stat().st_size < 10_000
    assert timeline_of(tmp_path, script).count_steps_from(4096 * 100 + 1) == 80_000 - 101
