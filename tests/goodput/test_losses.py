"""Scripted jobs whose every time is known, and what net_goodput and loss_s make of them."""

import random
import shutil
import time
from pathlib import Path

import pytest

import stepring
from stepring.live import follow
from stepring.views import judge
from support.ddp import FOREVER, STEP_S, WORK, Job
from support.jobs import T0, Script

TRAINING_S = STEP_S - WORK["DATA"]


def checked(path):
    """The report, once its parts are seen to add up."""
    report = follow(path).report()
    assert 0 <= report.net_goodput <= report.goodput
    assert all(seconds > 0 for seconds in report.loss_s.values())
    assert report.net_s + sum(report.loss_s.values()) == pytest.approx(report.wall_s, abs=1e-6)
    assert sum(report.time_s.values()) == pytest.approx(report.wall_s, abs=1e-6)
    for each in report.timeline:
        wall_s = sum(each.buckets_ns.values()) / 1e9
        assert each.net_s + sum(each.loss_s.values()) == pytest.approx(wall_s, abs=1e-6)
    assert sum(fix.saving_s for fix in report.fixes) <= sum(report.loss_s.values()) + 1e-6
    return report


def slow(rank, phase, seconds, steps=range(10**6)):
    return lambda r, step, p: seconds * (rank in (r, None) and p == phase and step in steps)


def together(*delays):
    return lambda *at: sum(delay(*at) for delay in delays)


def draw_delay(rng, ranks, steps, sickly):
    """One pause, or a stretch of slow steps, large enough to be told from work.

    Only the `sickly` half of the ranks have stretches, since a slow majority sets the usual pace.
    """
    rank, phase = rng.randrange(ranks), rng.choice(list(WORK))
    if rng.random() < 0.5:
        who = rng.choice([rank, None])
        return slow(who, phase, rng.uniform(0.3, 2.5), [rng.randrange(steps)])
    first = rng.choice([0, rng.randrange(steps - 30)])
    rank, phase = rng.choice(sickly), rng.choice(["DATA", "FORWARD", "OPTIMIZER"])
    return slow(rank, phase, rng.uniform(0.04, 0.08), range(first, first + rng.randint(30, steps)))


def write(path, seed, ranks, delays, waits):
    """100 steps with a checkpoint and, for odd seeds, a crash. `waits` are outside the steps."""
    delay, start_s, save_s, down_s = together(*delays), *waits
    job = Job(path, ranks, seed=seed)
    job.now = [each + start_s for each in job.now]
    job.train(range(50), delay).save(*[0.2] * (ranks - 1), 0.2 + save_s)
    if seed % 2:
        job.train(range(50, 70), delay).kill(ranks - 1)
        job = Job(path, ranks, seed=seed, start=max(job.now) + 1 + down_s)
    job.train(range(50, 100), delay).finish()
    return checked(path)


@pytest.mark.parametrize("seed", range(20))
def test_the_parts_add_up_and_a_delay_never_raises_net_goodput(tmp_path, seed):
    rng = random.Random(seed)
    ranks, delays, waits = rng.choice([2, 3, 4]), [], [0.0] * 3
    sickly = rng.sample(range(ranks), ranks // 2)
    before = write(tmp_path / "0", seed, ranks, delays, waits)
    for number in range(1, 5):
        if rng.random() < 0.3:
            waits[rng.randrange(3)] += rng.uniform(0.01, 3)
        else:
            delays.append(draw_delay(rng, ranks, 100, sickly))
        after = write(tmp_path / str(number), seed, ranks, delays, waits)
        # A delay can hide inside a longer one, and costs are measured through 3% of noise.
        assert after.net_goodput <= before.net_goodput + 0.005
        before = after


@pytest.mark.parametrize("culprit", [0, 2])
@pytest.mark.parametrize("phase", ["DATA", "FORWARD", "OPTIMIZER"])
def test_a_straggler_and_its_stall_count_once_whichever_rank_it_is(tmp_path, phase, culprit):
    delay = together(slow(culprit, phase, 0.05), slow(culprit, phase, 2, [60]))
    Job(tmp_path, 3).train(range(100), delay).finish()
    report = checked(tmp_path)
    assert report.net_s == pytest.approx(100 * TRAINING_S, rel=0.02)
    assert report.loss_s["straggler"] == pytest.approx(5, rel=0.04)
    assert report.loss_s["stall"] == pytest.approx(2, rel=0.02)
    assert report.loss_s["input"] < 0.25
    assert [fix.kind for fix in report.fixes[:3]] == ["straggler", "stall", "startup"]


@pytest.mark.parametrize("lesser", [0, 1])
def test_a_straggler_that_a_slower_one_hides_is_counted_too(tmp_path, lesser):
    delay = together(slow(3, "FORWARD", 0.08), slow(lesser, "DATA", 0.03))
    Job(tmp_path, 4).train(range(100), delay).finish()
    assert checked(tmp_path).net_s == pytest.approx(100 * TRAINING_S, rel=0.03)


def test_a_pause_between_batches_is_not_training(tmp_path):
    job = Job(tmp_path).train(range(50))
    job.now[1] += 3
    job.train(range(50, 100)).finish()
    report = checked(tmp_path)
    assert report.time_s["productive"] == pytest.approx(100 * TRAINING_S + 3, rel=0.02)
    assert report.net_s == pytest.approx(100 * TRAINING_S, rel=0.02)


def test_a_slow_loader_is_counted_once_though_a_finding_and_a_bucket_both_have_it(tmp_path):
    Job(tmp_path).train(range(100), slow(None, "DATA", 0.05)).finish()
    report = checked(tmp_path)
    assert report.net_goodput == pytest.approx(report.goodput, abs=0.002)
    assert "input_bound" not in report.loss_s
    assert (report.fixes[0].kind, report.fixes[0].finding) == ("input", report.findings[0].id)


def test_a_straggler_in_steps_that_are_redone_is_reprocessing(tmp_path):
    Job(tmp_path).train(range(80)).kill(1)
    Job(tmp_path, start=20).train(range(20, 120), slow(1, "FORWARD", 0.05)).finish()
    report = checked(tmp_path)
    assert report.loss_s["straggler"] == pytest.approx(40 * 0.05, rel=0.05)
    assert report.loss_s["reprocessing"] == report.time_s["reprocessing"]
    assert ["straggler" in each.loss_s for each in report.timeline] == [False, True]


def test_a_users_rule_takes_only_what_other_findings_leave(tmp_path):
    rules = tmp_path / "rules.yaml"
    rules.write_text("rules: [{id: waste, when: steps > 0, cost_s: 0.06 * steps}]")
    Job(tmp_path / "run").train(range(100), slow(1, "FORWARD", 0.05)).finish()
    loss_s = stepring.open_run(tmp_path / "run", rules=rules).report()["loss_s"]
    assert loss_s["waste"] == pytest.approx(97 * 0.01, rel=0.1)


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_hang_that_timed_out_is_not_also_detection(tmp_path, culprit):
    job = Job(tmp_path).train(range(50))
    job.train([50], lambda r, _, p: FOREVER if (r, p) == (culprit, "DATA") else 0)
    job.time_out(1 - culprit, 60)
    report = checked(tmp_path)
    assert report.loss_s["hang"] == pytest.approx(60, abs=0.2)
    assert report.loss_s.get("detection", 0) < 0.2
    assert report.fixes[0].kind == "hang"


def test_a_hang_counts_while_it_lasts(tmp_path):
    start = (time.time_ns() - T0) / 1e9 - 100
    job = Job(tmp_path, start=start).train(range(50))
    job.train([50], lambda r, _, p: FOREVER if (r, p) == (1, "FORWARD") else 0)
    for script in job.scripts:
        script.appender.commit(alive_ns=time.time_ns())
    report = checked(tmp_path)
    assert report.loss_s["hang"] == pytest.approx(report.findings[0].cost_s)
    assert report.loss_s["hang"] > 90
    assert report.net_goodput < 0.05
    assert judge(report).headline.startswith("The job is hung. Net goodput is")


@pytest.mark.parametrize(("down_s", "long"), [(0.5, False), (300, True)])
def test_advice_fits_the_size_of_the_downtime(tmp_path, down_s, long):
    with Script(tmp_path, 0) as process:
        process.batches(0, 0.01, 0.1, 0.2, 0.3)
        process.emit(0.3, "PROCESS_LOST")
    with Script(tmp_path, 0.3 + down_s) as process:
        process.batches(3, *(0.31 + down_s + each for each in (0, 0.1, 0.2)))
        process.end(0.51 + down_s)
    (advice,) = judge(checked(tmp_path)).next
    assert ("down for 5 min" in advice, "fix what failed" in advice) == (long, not long)


def test_the_verdict_gives_the_error_and_then_the_costliest_remedies(tmp_path):
    job = Job(tmp_path).train(range(60), slow(1, "FORWARD", 0.08)).save(2, 2).train([60])
    error = {"exception.type": "ValueError", "exception.message": "bad", "stepring.exception": 1}
    job.emit(0, "PROCESS_END", **error, **{"stepring.outcome": "failed"})
    job.emit(1, "PROCESS_END", **{"stepring.outcome": "finished"})
    job.commit()
    report = checked(tmp_path)
    verdict = judge(report)
    assert verdict.headline.startswith("The job failed. Net goodput is")
    assert verdict.error.endswith("ValueError: bad")
    assert [fix.kind for fix in report.fixes[:2]] == ["straggler", "checkpoint"]
    assert verdict.next[1:] == [fix.advice for fix in report.fixes[:2]]
    assert "--json" not in str(verdict)


@pytest.mark.parametrize("name", ["v1", "v1-folded", "v2-folded"])
def test_released_runs_add_up_and_folded_ones_give_an_upper_bound(tmp_path, name):
    golden = Path(__file__).parents[1] / "golden" / name / "run"
    report = checked(shutil.copytree(golden, tmp_path / "run"))
    assert ("at most" in judge(report).headline) == ("folded" in name)


def test_a_spans_failed_time_is_kept_beside_its_total(tmp_path):
    with Script(tmp_path, 0) as process:
        process.span("LOAD", 1, 2)
        process.span("LOAD", 2, 5, status="failed")
        process.end(5)
    (row,) = stepring.open_run(tmp_path).report()["spans"]
    assert (row["total_s"], row["not_ok_s"]) == (1, 3)


@pytest.mark.parametrize("listed", [100, 5])
def test_many_small_findings_of_a_type_are_one_fix(tmp_path, monkeypatch, listed):
    monkeypatch.setattr("stepring.diagnosis._diagnosis.MOST_FINDINGS", listed)
    pauses, phases = 12, ["DATA", "FORWARD", "OPTIMIZER"]
    where = {10 + 13 * n: (n // 3, phases[n % 3]) for n in range(pauses)}
    job = Job(tmp_path, pauses // 3)
    job.train(range(max(where) + 10), lambda r, step, p: 0.4 * (where.get(step) == (r, p))).finish()
    report = checked(tmp_path)
    assert report.fixes[0].saving_s == pytest.approx(report.loss_s["stall"])
    assert report.fixes[0].saving_s == pytest.approx(0.4 * pauses, rel=0.05)
    assert f"{pauses} small stall findings" in judge(report).why[0]


def test_a_hang_that_ended_the_job_is_fixed_first_though_other_losses_are_larger(tmp_path):
    job = Job(tmp_path)
    job.now = [each + 300 for each in job.now]
    job.train(range(50)).train([50], lambda r, _, p: FOREVER if (r, p) == (1, "DATA") else 0)
    job.time_out(0, 60)
    assert [fix.kind for fix in checked(tmp_path).fixes] == ["hang", "startup"]
