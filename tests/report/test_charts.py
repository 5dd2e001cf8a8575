"""Folding windows into series of a fixed size."""

import numpy as np
import pytest

from stepring.report._charts import COLUMNS, PHASES, ROWS, Charts
from support.windows import window


@pytest.mark.parametrize("size", [37, 3000])
def test_the_fold_equals_a_direct_sum_whatever_the_windows(size):
    generator = np.random.default_rng(0)
    step_s, late_s = generator.random(4096), generator.random((4096, 128))
    charts = Charts()
    for first in range(0, 4096, size):
        charts.add(window(first, step_s[first : first + size], late_s[first : first + size]))

    columns, by_column = charts.columns, step_s.reshape(COLUMNS, 8)
    assert np.allclose(columns["total_s"], by_column.sum(axis=1))
    assert np.allclose(columns["phase_s"][:, 0], by_column.sum(axis=1) / 100)
    assert (columns["first"]["step"] == np.arange(0, 4096, 8)).all()
    assert (columns["last"]["step"] == np.arange(7, 4096, 8)).all()
    assert (step_s[columns["worst"]["step"]] == by_column.max(axis=1)).all()
    by_cell = late_s.reshape(COLUMNS, 8, ROWS, 2)
    assert np.allclose(charts.cells["total_s"], by_cell.max(axis=3).sum(axis=1))
    assert (
        charts.cells["worst"] == by_cell.max(axis=1).argmax(axis=2) + np.arange(0, 128, 2)
    ).all()


def test_one_long_step_and_one_slow_rank_in_1024_survive():
    charts = Charts()
    for first in range(0, 20_000, 1000):
        step_s, late_s = np.ones(1000), np.zeros((1000, 1024), np.float32)
        late_s[:, 777] = 0.25
        if first == 3000:
            step_s[141], late_s[141, 5] = 31, 30
        charts.add(window(first, step_s, late_s))

    columns, cells = charts.columns, charts.cells
    assert cells.shape <= (COLUMNS, ROWS)
    worst = columns["worst_s"].argmax()
    assert (columns["worst_s"][worst], columns["worst"]["step"][worst]) == (31, 3141)
    assert cells[["worst", "worst_s"]][worst, 0].item() == (5, 30)
    slow = cells[:, 777 // charts.ranks_per_row]
    assert (set(slow["worst"]), set(slow["total_s"] / slow["steps"])) == ({777}, {0.25})


def test_a_job_that_resumes_with_more_ranks_keeps_its_earlier_straggler():
    charts = Charts()
    charts.add(window(0, np.ones(4), np.tile([0, 0, 0, 0.5], (4, 1))))
    charts.add(window(2, np.ones(4), np.zeros((4, 2)), attempt=2, ranks=[0, 255]))

    assert charts.columns["first"]["attempt"].tolist() == [1] * 4 + [2] * 4
    assert charts.cells[:4, 0].tolist() == [(1, 0.5, 0.5, 3)] * 4
    assert charts.cells["steps"][:, -1].tolist() == [0] * 4 + [1] * 4


def test_a_repeated_phase_is_summed_and_names_past_the_limit_stay_in_the_total():
    charts = Charts()
    phases = ("DATA", "DATA", *map(str, range(60)))
    charts.add(window(0, np.ones(1), np.zeros((1, 1)), phases=phases))

    assert len(charts.phases) == PHASES
    assert (charts.columns["phase_s"][0, 0], charts.columns["total_s"][0]) == (0.02, 1)
