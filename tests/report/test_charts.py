"""Folding a run's steps into series of a bounded size."""

import contextlib
import tempfile
from types import SimpleNamespace

import numpy as np
import pytest

from stepring.report import Charts, Measure, StepLog, _step_log
from support.windows import window

FORWARD, BACKWARD = Measure("phase", "FORWARD"), Measure("phase", "BACKWARD")


def finding(*steps, rank=None, phase=None):
    return SimpleNamespace(attempt=1, steps=steps, rank=rank, ranks=(), phase=phase)


def charts_of(windows, *findings):
    with contextlib.closing(StepLog()) as log:
        for each in windows:
            log.add(each)
        per_rank = [SimpleNamespace(rank=rank, state="finished") for rank in sorted(log.late_s)]
        return Charts(log, SimpleNamespace(findings=findings, faults=(), per_rank=per_rank))


def cut_up(forward_s, size):
    return (window(at, forward_s[at : at + size]) for at in range(0, len(forward_s), size))


@pytest.mark.parametrize("size", [137, 3000])
def test_the_fold_equals_a_direct_sum_whatever_the_windows(size):
    forward_s = np.random.default_rng(0).random((4096, 128), np.float32)
    whole = window(0, forward_s)
    charts = charts_of(cut_up(forward_s, size), finding((1000, 1999), rank=77))

    def summed(values, edges=charts.edges):
        return np.add.reduceat(values.astype(float), edges[:-1])

    columns, place = charts.columns, charts.measures.index(FORWARD)
    assert 1 < len(charts.listed.edges) < len(charts.edges) < 4096
    assert np.allclose(columns["total_s"], summed(whole.step_s))
    assert np.allclose(charts.phase_s.sum(axis=0) + columns["wait_s"], columns["total_s"])
    assert (columns["first"]["step"] == charts.edges[:-1]).all()
    assert (columns["last"]["step"] == charts.edges[1:] - 1).all()
    assert (columns["start_ns"] == charts.edges[:-1] * 10**9).all()
    worst_s = np.maximum.reduceat(whole.step_s, charts.edges[:-1])
    assert (whole.step_s[columns["worst"]["step"]] == worst_s).all()
    assert np.allclose(charts.listed.total_s[place].T, summed(forward_s, charts.listed.edges))
    assert np.allclose(charts.followed.total_s[place, 0], summed(forward_s[:, 77]))
    by_row = whole.late_s.reshape(4096, 64, 2).max(axis=2)
    assert np.allclose(charts.cells["total_s"].T, summed(by_row))
    by_rank = np.maximum.reduceat(whole.late_s, charts.edges[:-1])
    assert (
        np.take_along_axis(by_rank, charts.cells["worst"].T, 1) == charts.cells["worst_s"].T
    ).all()


def test_a_long_run_has_single_steps_around_each_finding():
    findings = finding((123_457, 170_000)), finding((5001, 5001), (90_001, 90_001))
    charts = charts_of(cut_up(np.ones((200_000, 2), np.float32), 20_000), *findings)

    assert len(charts.columns) < 10_000
    for step in (123_457, 170_000, 5001, 90_001, 199_899):
        assert np.isin(np.arange(step - 100, step + 101), charts.edges).all()


def test_one_long_step_and_one_slow_rank_survive_in_a_wide_run_with_no_finding():
    forward_s = np.ones((2000, 1100), np.float32)
    forward_s[:, 1077] += 0.25
    forward_s[1141, 5] += 30
    charts = charts_of(cut_up(forward_s, 250))

    columns, worst = charts.columns, charts.columns["worst_s"].argmax()
    assert (charts.counts[worst] > 1, columns["worst"]["step"][worst]) == (True, 1141)
    assert charts.cells[["worst", "worst_s"]][0, worst].item() == (5, pytest.approx(30))
    slow = charts.cells[1077 // charts.ranks_per_row]
    assert set(slow["worst"]) == {1077}
    assert slow["total_s"] / slow["steps"] == pytest.approx(0.25, abs=1e-4)
    assert (len(charts.listed.ranks), charts.notable[:2]) == (1024, [1077, 5])


@pytest.mark.parametrize("ranks", [2, 5])
def test_the_wait_for_a_straggler_is_in_no_phase(ranks):
    forward_s = np.full((20, ranks), 0.3, np.float32)
    forward_s[10:, 1] += 0.4
    charts = charts_of([window(0, forward_s)])

    assert charts.columns["wait_s"] == pytest.approx([0] * 10 + [0.4] * 10, abs=1e-5)
    assert charts.phase_s[charts.measures.index(BACKWARD)] == pytest.approx(0.5)


def test_a_rank_counts_only_the_steps_of_the_attempts_that_had_it():
    first = window(0, np.tile(np.float32([1, 1, 1, 1.5]), (4, 1)))
    charts = charts_of([first, window(2, np.ones((4, 2), np.float32), attempt=2, ranks=[0, 255])])

    assert charts.columns["first"]["attempt"].tolist() == [1] * 4 + [2] * 4
    assert charts.cells[3, :4].tolist() == [(1, 0.5, 0.5, 3)] * 4
    assert charts.listed.steps[3:].tolist() == [[1] * 4 + [0] * 4, [0] * 4 + [1] * 4]


def test_phases_past_the_limit_are_summed_as_one_unless_a_finding_names_them():
    own = [str(index) for index in range(30)]
    charts = charts_of([window(0, np.ones((1, 1), np.float32), own=own)], finding(phase="29"))

    assert Measure("phase", "29") in charts.measures
    assert charts.phase_s[charts.measures.index(Measure("phase")), 0] == pytest.approx(0.19)
    assert charts.phase_s.sum() == pytest.approx(charts.columns["total_s"][0])


def test_steps_that_cannot_be_kept_on_disk_are_an_error_with_a_remedy(monkeypatch, tmp_path):
    monkeypatch.setattr(_step_log, "_IN_MEMORY_BYTES", 1)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "gone"))

    with pytest.raises(OSError, match=r"cannot keep the run's steps in .*gone.*Set TMPDIR"):
        charts_of([window(0, np.ones((4, 2), np.float32))])
