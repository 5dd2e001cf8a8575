"""Slow jobs whose every time is known, and what the report makes of them."""

import random

import pytest

import stepring
from support.ddp import STEP_S, WORK, Job


def findings(path, **options):
    found = stepring.open_run(path, **options).report()["findings"]
    return [each for each in found if each["type"] != "compute_bound"]


def brief(finding):
    return finding["type"], finding["rank"], finding["phase"], finding["pattern"]


def slow(rank, phase, seconds, steps=range(10**6)):
    return lambda r, step, p: seconds * (r == rank and p == phase and step in steps)


def test_a_healthy_job_is_only_bound_by_its_computation(tmp_path):
    Job(tmp_path, 4).train(range(100)).finish()
    report = stepring.open_run(tmp_path).report()
    assert [each["type"] for each in report["findings"]] == ["compute_bound"]
    assert report["diagnosis"] == {
        "windows": 3,
        "steps": 97,
        "late_ranks": [],
        "dead_ranks": [],
        "unseen_ranks": [],
        "device_time": False,
        "gaps_productive": True,
        "notes": [],
    }


def test_clocks_that_differ_make_no_straggler(tmp_path):
    Job(tmp_path, skew=5).train(range(100)).finish()
    assert findings(tmp_path) == []


@pytest.mark.parametrize("phase", ["DATA", "FORWARD", "OPTIMIZER"])
@pytest.mark.parametrize(("ranks", "culprit"), [(2, 1), (2, 0), (40, 17)])
def test_the_slow_rank_is_named_and_not_those_that_wait(tmp_path, phase, ranks, culprit):
    Job(tmp_path, ranks, skew=5 / ranks).train(range(100), slow(culprit, phase, 0.03)).finish()
    (finding,) = stepring.open_run(tmp_path).report()["findings"]
    assert brief(finding) == ("straggler", culprit, phase, "fixed")
    assert (finding["host"], finding["ranks"]) == (f"node-{culprit}", [culprit])
    assert finding["cost_s"] == pytest.approx(3, rel=0.12)
    assert finding["evidence"]["delay_s"] == pytest.approx(0.03, rel=0.12)
    assert finding["summary"].startswith(f"Rank {culprit} on node-{culprit} held the others up")


def test_a_straggler_has_the_steps_and_cost_of_its_own_stretch(tmp_path):
    Job(tmp_path).train(range(300), slow(1, "FORWARD", 0.05, range(80, 167))).finish()
    (finding,) = findings(tmp_path)
    assert finding["steps"] == [[80, 166]]
    assert finding["cost_s"] == pytest.approx(87 * 0.05, rel=0.05)


def test_small_delays_of_the_same_rank_do_not_stretch_its_steps(tmp_path):
    large, small = slow(1, "DATA", 0.08, range(90, 150)), slow(1, "DATA", 0.012, range(0, 300, 3))
    Job(tmp_path).train(range(300), lambda *at: large(*at) or small(*at)).finish()
    assert findings(tmp_path)[0]["steps"] == [[90, 149]]


@pytest.mark.parametrize("strays", [[8], [8, 30, 31, 60], [45, 75], [150, 170]])
def test_stray_delays_as_large_as_its_own_do_not_stretch_its_steps(tmp_path, strays):
    delay = slow(1, "DATA", 0.08, [*strays, *range(80, 140)])
    Job(tmp_path).train(range(80), delay).save(0.1).train(range(80, 200), delay).finish()
    assert findings(tmp_path)[0]["steps"] == [[80, 139]]


def test_a_straggler_that_comes_now_and_then_keeps_all_its_steps(tmp_path):
    Job(tmp_path).train(range(300), slow(1, "DATA", 0.08, range(20, 281, 3))).finish()
    assert findings(tmp_path)[0]["steps"] == [[20, 278]]


@pytest.mark.parametrize(("steps", "expected"), [(160, []), (600, ["slowdown"])])
def test_steps_that_only_grow_uneven_are_no_slowdown_until_that_costs_much(
    tmp_path, steps, expected
):
    rng = random.Random(0)
    busy = [rng.choice([0, 0, 0.08]) * (step > 80) for step in range(steps)]
    Job(tmp_path, 1).train(range(steps), lambda _, step, p: busy[step] * (p == "FORWARD")).finish()
    assert [each["type"] for each in findings(tmp_path)] == expected


def test_a_slow_rank_that_alternates_is_rotating(tmp_path):
    Job(tmp_path).train(
        range(100), lambda r, step, p: 0.03 * (p == "DATA" and r == step % 2)
    ).finish()
    (finding,) = findings(tmp_path)
    assert brief(finding) == ("straggler", None, "DATA", "rotating")
    assert finding["ranks"] == [0, 1]


@pytest.mark.parametrize("phase", ["DATA", "FORWARD", "OPTIMIZER"])
@pytest.mark.parametrize("step", [42, 43, 50])  # the end of a window, its start, and its middle
def test_one_pause_is_a_stall_at_that_step(tmp_path, phase, step):
    Job(tmp_path).train(range(100), slow(1, phase, 1, [step])).finish()
    (finding,) = findings(tmp_path)
    assert brief(finding) == ("stall", 1, phase, None)
    assert (finding["step"], finding["cost_s"]) == (step, pytest.approx(1, rel=0.02))


def test_a_pause_of_all_ranks_blames_none(tmp_path):
    Job(tmp_path).train(range(60), lambda r, step, p: p == "DATA" and step == 20).finish()
    assert list(map(brief, findings(tmp_path))) == [("stall", None, "DATA", None)]


@pytest.mark.parametrize("sync", ["ALLREDUCE", "exchange", "OPTIMIZER"])
def test_ranks_may_wait_for_each_other_outside_backward(tmp_path, sync):
    work = {"DATA": 0.002, "FORWARD": 0.03, "BACKWARD": 0.05, sync: 0.01} | {"OPTIMIZER": 0.008}
    Job(tmp_path).train(
        range(60), slow(1, "BACKWARD", 0.03), work=work, sync=sync, shown=work
    ).finish()
    assert list(map(brief, findings(tmp_path))) == [("straggler", 1, "BACKWARD", "fixed")]


def test_batch_times_alone_cannot_tell_a_straggler_and_the_report_says_so(tmp_path):
    Job(tmp_path).train(range(60), slow(1, "FORWARD", 0.03), shown=()).finish()
    report = stepring.open_run(tmp_path).report()
    assert report["findings"] == []
    assert "cannot be told from batch times" in report["diagnosis"]["notes"][0]


def test_ranks_that_never_wait_show_a_straggler_in_batch_times(tmp_path):
    Job(tmp_path, 3).train(range(60), slow(1, "FORWARD", 0.03), shown=(), sync=None).finish()
    assert list(map(brief, findings(tmp_path))) == [("straggler", 1, "BATCH", "fixed")]


@pytest.mark.parametrize("gpu", [False, True])
def test_slow_input_on_a_gpu_with_no_device_timing_is_an_upper_bound(tmp_path, gpu):
    about = {"stepring.accelerator": "nvidia"} if gpu else {}
    Job(tmp_path, about=about).train(range(100), work=WORK | {"DATA": 0.13}).finish()
    (finding,) = findings(tmp_path)
    assert (finding["type"], finding["upper_bound"]) == ("input_bound", gpu)
    assert finding["cost_s"] == pytest.approx(13, rel=0.05)


def test_a_loader_that_is_a_little_slower_is_an_imbalance(tmp_path):
    Job(tmp_path).train(range(100), slow(0, "DATA", 0.006)).finish()
    assert list(map(brief, findings(tmp_path))) == [("input_imbalance", 0, "DATA", None)]


@pytest.mark.parametrize(
    ("seconds", "expected", "cost_s"),
    [
        ((1, 1, 1), ("checkpoint_pressure", None), 5),
        ((1,), ("checkpoint_pressure", None), 5),
        ((0.1, 0.1, 0.6), ("checkpoint_skew", 2), 2.5),
    ],
)
def test_checkpoints_are_neither_stragglers_nor_stalls(tmp_path, seconds, expected, cost_s):
    job = Job(tmp_path, 3).train(range(20))
    for first in range(20, 120, 20):
        job.save(*seconds).train(range(first, first + 20))
    job.finish()
    (finding,) = findings(tmp_path)
    assert (brief(finding)[:2], finding["cost_s"]) == (expected, pytest.approx(cost_s, rel=0.01))


def test_steps_that_grow_are_a_slowdown(tmp_path):
    def growth(rank, step, phase):
        return (phase == "FORWARD") * max(step - 50, 0) * STEP_S / 400

    Job(tmp_path).train(range(250), growth).finish()
    (finding,) = findings(tmp_path)
    assert brief(finding) == ("slowdown", None, "FORWARD", None)
    assert finding["cost_s"] == pytest.approx(
        sum(growth(0, s, "FORWARD") for s in range(250)), rel=0.1
    )


@pytest.mark.parametrize("busy", [0, 0.2])
@pytest.mark.parametrize("slow_steps", [[(120, 159)], [(60, 109), (300, 349)]])
def test_a_slowdown_has_its_own_steps_and_not_the_noisy_ones_around(tmp_path, slow_steps, busy):
    rng = random.Random(0)
    shares = [(step > 20 and rng.random() < busy) * rng.uniform(0, 0.4) for step in range(400)]
    for first, last in slow_steps:
        shares[first : last + 1] = [0.5] * (last + 1 - first)
    job = Job(tmp_path, 1)
    job.train(range(400), lambda _, step, p: shares[step] * STEP_S * (p == "FORWARD")).finish()
    (finding,) = findings(tmp_path)
    assert finding["steps"] == [pytest.approx(each, abs=20 * busy) for each in slow_steps]
    assert finding["cost_s"] == pytest.approx(shares.count(0.5) * STEP_S / 2, rel=0.15)


def test_each_attempt_is_judged_alone(tmp_path):
    first = Job(tmp_path).train(range(60))
    first.time_out(0, 0.01)
    Job(tmp_path, start=100).train(range(40, 100), slow(1, "DATA", 0.03)).finish()
    (finding,) = findings(tmp_path)
    assert (finding["type"], finding["attempt"], finding["steps"]) == ("straggler", 2, [[43, 99]])


def test_steps_that_start_again_each_epoch_are_still_matched(tmp_path):
    job = Job(tmp_path)
    for _ in range(4):
        with job.span("EPOCH"):
            job.train(range(25), slow(1, "DATA", 0.03))
    job.finish()
    report = stepring.open_run(tmp_path, window="epoch").report()
    assert (report["diagnosis"]["windows"], report["diagnosis"]["steps"]) == (4, 97)
    assert report["findings"][0]["cost_s"] == pytest.approx(97 * 0.03, rel=0.05)


def test_a_rule_of_the_users_reads_the_users_own_span(tmp_path):
    work = WORK | {"Log images": 0.02}
    Job(tmp_path).train(range(50), work=work, shown=work).finish()
    (rules := tmp_path / "rules.yaml").write_text(
        "rules:\n- {id: logging, required_metrics: [span_log_images_s], priority: 20,\n"
        "   when: span_log_images_s > step_s / 10, cost_s: span_log_images_s * steps,\n"
        "   suppresses_tags: [compute_bound]}\n"
    )
    (finding,) = stepring.open_run(tmp_path, rules=rules).report()["findings"]
    assert (finding["type"], finding["cost_s"]) == ("logging", pytest.approx(47 * 0.02, rel=0.05))


def test_steps_with_lost_events_are_left_out_and_counted(tmp_path):
    job = Job(tmp_path, 1).train(range(30))
    job.commit()
    job.scripts[0].appender.describe(losses={"dropped": 800})
    job.now[0] += 100 * STEP_S
    job.train(range(130, 160)).finish()
    report = stepring.open_run(tmp_path).report()
    assert [each["type"] for each in report["findings"]] == ["compute_bound"]
    assert report["diagnosis"]["notes"] == ["Lost events kept 1 step out of the analysis."]


def test_a_rotating_start_does_not_hide_a_later_fixed_straggler(tmp_path):
    def delay(rank, step, phase):
        return 0.03 * (phase == "DATA" and rank == (step % 4 if step < 43 else 2))

    Job(tmp_path, 4).train(range(400), delay).finish()
    fixed, rotating = findings(tmp_path)
    assert (brief(fixed), rotating["pattern"]) == (("straggler", 2, "DATA", "fixed"), "rotating")
    assert fixed["cost_s"] + rotating["cost_s"] == pytest.approx(400 * 0.03, rel=0.1)


def test_a_rank_seen_without_its_peers_is_not_blamed_for_waiting(tmp_path):
    job = Job(tmp_path, 1, about={"stepring.world_size": "2"})
    job.train(range(60), slow(0, "BACKWARD", 1, [50])).finish()
    assert list(map(brief, findings(tmp_path))) == [("stall", None, "BACKWARD", None)]


def test_a_loader_that_restarts_after_each_validation_is_seen(tmp_path):
    job = Job(tmp_path)
    for first in range(0, 200, 50):
        job.train(range(first, first + 50), lambda r, step, p: 5 * (p == "DATA" and step % 50 == 0))
        with job.span("VALIDATION"):
            job.now = [now + 2 for now in job.now]
    job.finish()
    (finding,) = stepring.open_run(tmp_path).report()["findings"]
    assert (brief(finding), finding["count"]) == (("stall", None, "DATA", None), 3)
    assert finding["cost_s"] == pytest.approx(15, rel=0.01)


@pytest.mark.parametrize(("ranks", "steps", "every"), [(1, 43, 10), (2, 4000, 100)])
def test_pauses_that_recur_are_all_counted(tmp_path, ranks, steps, every):
    pauses = range(5, steps, every)
    Job(tmp_path, ranks).train(range(steps), slow(0, "FORWARD", 1, pauses)).finish()
    (finding,) = findings(tmp_path)
    assert finding["cost_s"] == pytest.approx(len(pauses), rel=0.02)


def test_a_pause_in_the_very_last_step_is_a_stall(tmp_path):
    Job(tmp_path).train(range(44), slow(1, "DATA", 30, [43])).finish()
    assert list(map(brief, findings(tmp_path))) == [("stall", 1, "DATA", None)]


@pytest.mark.parametrize("pause", [0, 2])
def test_the_long_step_that_ends_an_accumulation_is_no_stall(tmp_path, pause):
    job, micro = Job(tmp_path), {k: v for k, v in WORK.items() if k != "OPTIMIZER"}
    for first in range(0, 192, 16):
        job.train(range(first, first + 15), slow(1, "BACKWARD", pause, [49]), work=micro, sync=None)
        job.train([first + 15], work=WORK | {"BACKWARD": 0.2, "OPTIMIZER": 0.15})
    job.finish()
    stalls = [(each["rank"], each["step"]) for each in findings(tmp_path)]
    assert stalls == [(1, 49)] * bool(pause)
