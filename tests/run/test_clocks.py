"""Hosts whose clocks disagree, by up to an hour either way."""

import os
import time
from pathlib import Path

import pytest
from hypothesis import Phase, example, given, settings
from hypothesis import strategies as st

import stepring
from stepring import _core
from support.ddp import FOREVER, WORK, Job
from support.jobs import T0, Script
from support.live_job import slow_job
from support.processes import require_program, wait_until

SKEWS = st.sampled_from([0, 0.3, -0.3, 2, -7, 20, -20, 3600, -3600]) | st.floats(-3600, 3600)


def figures(value):
    """A report's values in a row, with each moment counted from the first."""
    flat, moments = [], []

    def walk(key, each):
        if isinstance(each, dict):
            for name in each.keys() - {"run", "notes", "clock_offsets_s", "summary"}:
                walk(f"{key}.{name}", each[name])
        elif isinstance(each, list):
            for index, item in enumerate(each):
                walk(f"{key}.{index}", item)
        elif key.endswith("_ns"):
            moments.append((key, each))
        else:
            flat.append((key, each / 1000 if key.endswith("_ms") else each))

    walk("", value)
    first = min((ns for _, ns in moments), default=0)
    return dict(flat) | {key: (ns - first) / 1e9 for key, ns in moments}


def hard_job(path, ahead):
    """A straggler and a kill; a crash loop with a host replaced; a hang; and then the end."""

    def attempt(start, names):
        hosts = [(name, ahead[name]) for name in names for _ in range(2)]
        return Job(path, start=start, hosts=hosts, seed=start)

    attempt(0, "abc").train(range(90), lambda r, _, p: 0.03 * ((r, p) == (3, "DATA"))).kill(2)
    attempt(20, "adc").train(range(80, 90)).kill(5)
    attempt(25, "adc").kill(1)
    attempt(30, "cda").train(range(80, 90)).kill(0)
    stuck = attempt(40, "adc")
    stuck.train(range(80, 140), lambda *at: FOREVER if at == (4, 130, "FORWARD") else 0)
    stuck.time_out(0, after=30)
    attempt(90, "adc").train(range(120, 170)).finish()
    return stepring.open_run(path).report()


@pytest.fixture(scope="module")
def truth(tmp_path_factory):
    report = hard_job(tmp_path_factory.mktemp("run"), dict.fromkeys("abcd", 0))
    assert [fault["rank"] for fault in report["faults"]] == [2, 5, 1, 0, 0]
    assert [(f["type"], f["rank"]) for f in report["findings"][:2]] == [
        ("hang", 4),
        ("straggler", 3),
    ]
    assert "clock" not in str(report["diagnosis"])
    return report


@settings(max_examples=20, phases=[Phase.explicit, Phase.generate])
@given(st.tuples(SKEWS, SKEWS, SKEWS, SKEWS))
@example((3600, 0, 0, 0))
@example((0, -3600, 0, 3600))
@example((0, 10, 0, -10))
def test_no_figure_or_finding_depends_on_the_clocks(truth, tmp_path_factory, skews):
    report = hard_job(tmp_path_factory.mktemp("run"), dict(zip("abcd", skews, strict=True)))
    assert figures(report) == pytest.approx(figures(truth), abs=0.025)


def test_the_odd_clock_is_named_and_the_others_date_the_run(tmp_path):
    hosts = [("odd", -20), ("b", 0), ("c", 0)]
    Job(tmp_path, hosts=hosts).train(range(50)).finish()
    run = stepring.open_run(tmp_path)
    report = run.report()
    assert report["clock_offsets_s"] == pytest.approx({"odd": -20}, abs=0.001)
    assert "odd is 20 s behind" in report["diagnosis"]["notes"][0]
    assert run.spans()["start_ns"].min() == pytest.approx(T0 + 10**9, abs=10**6)


@pytest.mark.parametrize("phase", ["DATA", "FORWARD", "OPTIMIZER"])
def test_a_slow_rank_is_not_taken_for_a_slow_clock(tmp_path, phase):
    Job(tmp_path).train(range(50), lambda *at: 2 * (at[::2] == (1, phase))).finish()
    assert stepring.open_run(tmp_path).report()["clock_offsets_s"] == {}


@pytest.mark.parametrize("shown", [(), ("DATA",)])
def test_with_no_span_where_ranks_meet_a_lag_of_under_a_step_is_not_a_clocks(tmp_path, shown):
    job = Job(tmp_path).train(range(50), lambda *at: 2 * (at[::2] == (1, "OPTIMIZER")), shown=shown)
    job.kill(0)
    report = stepring.open_run(tmp_path).report()
    assert (report["clock_offsets_s"], report["faults"][0]["rank"]) == ({}, 0)


@pytest.mark.parametrize("ahead", [0, -20, 3600])
def test_the_stages_of_a_pipeline_are_not_taken_for_clocks(tmp_path, ahead):
    job = Job(tmp_path, hosts=[(f"stage-{rank}", ahead * (rank == 1)) for rank in range(4)])
    for step in range(40):
        job.everyone("BATCH_START", step)
        at = max(job.now)
        for phase, ranks in (("FORWARD", range(4)), ("BACKWARD", range(3, -1, -1))):
            for rank in ranks:
                job.emit(rank, f"{phase}_START")
                at = job.now[rank] = at + 0.5
                job.emit(rank, f"{phase}_END")
        job.everyone("BATCH_END")
    job.finish()
    offsets = stepring.open_run(tmp_path).report()["clock_offsets_s"]
    assert offsets == pytest.approx({"stage-1": ahead} if ahead else {}, abs=1)


@pytest.mark.parametrize("ahead", [0, -20, 3600])
@pytest.mark.parametrize("updates_shown", [True, False])
def test_a_straggler_under_gradient_accumulation_hides_no_offset(tmp_path, ahead, updates_shown):
    job = Job(tmp_path, hosts=[("a", 0), ("b", ahead)])
    for step in range(80):
        updates = step % 8 == 7
        shown = [*WORK][: 3 + (updates and updates_shown)]
        sync = "BACKWARD" if updates else None
        job.train([step], lambda *at: 0.3 * (at[::2] == (1, "DATA")), sync=sync, shown=shown)
    job.finish()
    offsets = stepring.open_run(tmp_path).report()["clock_offsets_s"]
    assert offsets == pytest.approx({"b": ahead} if ahead else {}, abs=0.02)


def test_a_rank_that_comes_after_its_peer_gave_up_keeps_its_time(tmp_path):
    for rank, start in enumerate((0, 900)):
        with Script(tmp_path, start, rank, **{"host.name": f"pod-{rank}"}) as script:
            script.end(start + 600, "failed")
    report = stepring.open_run(tmp_path).report()
    assert (report["wall_s"], report["clock_offsets_s"]) == (1500, {})
    assert "15 min apart" in report["diagnosis"]["notes"][-1]


def test_ranks_that_do_not_keep_step_keep_their_times_with_a_note(tmp_path):
    job = Job(tmp_path, hosts=[("a", 0), ("b", 30)])
    job.train(range(50), lambda rank, *_: 0.002 * rank, sync=None).finish()
    report = stepring.open_run(tmp_path).report()
    assert report["wall_s"] > 35
    assert "cannot be checked" in report["diagnosis"]["notes"][-1]


def test_a_job_that_fails_before_its_first_step_is_tied_by_its_start(tmp_path):
    for start in (0, 10, 20):
        Job(tmp_path, start=start, hosts=[("a", 0), ("b", -3600)]).kill(1)
    report = stepring.open_run(tmp_path).report()
    assert (report["attempts"], report["wall_s"]) == (3, pytest.approx(21, abs=0.1))


def test_an_attempt_on_new_hosts_follows_the_one_that_it_resumed(tmp_path):
    Job(tmp_path, hosts=[("a", 0)]).train(range(50)).kill(0)
    Job(tmp_path, start=10, hosts=[("b", -3600)]).train(range(40, 60)).finish()
    report = stepring.open_run(tmp_path).report()
    assert (report["uses"], report["state"]) == (1, "finished")
    assert report["faults"][0]["lost_steps"] == 10
    assert "share no host" in report["diagnosis"]["notes"][-1]


def test_a_death_is_blamed_before_an_exception_that_is_too_close_to_order(tmp_path):
    Job(tmp_path, hosts=[("a", 0), ("b", 0.005)]).train(range(50)).kill(1, noticed=0.001)
    assert stepring.open_run(tmp_path).report()["faults"][0]["rank"] == 1


def unfinished(path, ahead, silent_s, about=None):
    """A job on other hosts whose rank 1 stopped in FORWARD, and last wrote `silent_s` ago."""
    start = (time.time_ns() - T0) / 1e9 - silent_s - 1 - 50 * 0.09
    job = Job(path, start=start, hosts=[("a", ahead[0]), ("b", ahead[1])], about=about)
    job.train(range(51), lambda *at: FOREVER if at == (1, 50, "FORWARD") else 0)
    for script in job.scripts:
        script.appender.commit(alive_ns=script.appender.latest_ns)
    for segment in Path(path).rglob("*.seg"):
        os.utime(segment, (time.time() - silent_s,) * 2)


AHEAD = [(0, 0), (3600, 3600), (-3600, -3600), (0, 3600), (-3600, 0), (0, -20), (20, 0)]


@pytest.mark.parametrize("ahead", AHEAD)
@pytest.mark.parametrize(("silent_s", "state"), [(1, "running"), (300, "unknown")])
def test_whether_a_job_is_alive_does_not_depend_on_the_readers_clock(ahead, silent_s, state):
    unfinished("run", ahead, silent_s)
    report = stepring.open_run("run").report()
    assert [row["state"] for row in report["per_rank"]] == [state] * 2
    if state == "running":
        assert all(0 < row["heard_age_s"] < 15 for row in report["per_rank"])


def test_a_journal_that_grows_is_alive_though_the_file_server_is_as_far_out_as_the_writer():
    then = time.time() - 3000
    script = Script("run", then - T0 / 1e9, **{"host.name": "far"})
    run = None
    for state in ("unknown", "running"):
        then += 1
        script.appender.commit(alive_ns=int(then * 1e9))
        os.utime(next(Path("run").rglob("*.seg")), (then, then))
        run = run or stepring.open_run("run")
        assert run.report()["state"] == state


@pytest.mark.parametrize("ahead", AHEAD)
@pytest.mark.parametrize(("silent_s", "told"), [(1, []), (30, [(1, 20)])])
def test_the_server_times_a_hang_by_its_own_clock(ahead, silent_s, told):
    from stepring.serve._watch import Watch

    os.mkdir("served")
    watch, hangs = Watch("served", None), []
    watch.listeners.append(lambda _, window, facts: window or hangs.extend(facts))
    unfinished("served/job", ahead, silent_s, {_core.RECEIVED: "numbered"})
    watch.look()
    found = [(each.subject.rank, each.subject.metrics["hang_s"]) for each in hangs]
    assert found == [(rank, pytest.approx(seconds, abs=5)) for rank, seconds in told]


def another_host(ahead):
    """The prefix for a command that has a name, clocks and shared memory of its own."""
    setup = 'hostname far && mount -t tmpfs shm "$STEPRING_SHM_DIR" && exec "$@"'
    return [
        *(require_program("unshare"), "-Urm", "--uts", "--time", "--fork", "--kill-child"),
        *("sh", "-c", setup, "sh", require_program("faketime"), "-m", "--exclude-monotonic"),
        *("-f", f"{ahead:+}"),
    ]


def test_a_real_job_with_one_host_an_hour_behind_is_read_rightly_live_and_afterwards():
    def straggling():
        report = stepring.open_run("stepring-runs/job").report()
        return any(each["type"] == "straggler" for each in report["findings"]) and report

    began = time.monotonic()
    with slow_job({"NO_FAKE_STAT": "1"}, [(), another_host(-3600)]) as job:
        wait_until(lambda: os.path.isdir("stepring-runs/job/journal"))
        live = wait_until(straggling, timeout=60)
        assert job.finish() == ""
    assert [row["state"] for row in live["per_rank"]] == ["running"] * 2
    for report in (live, straggling()):
        assert report["clock_offsets_s"] == pytest.approx({"far": -3600}, abs=0.05)
        assert (report["attempts"], report["faults"]) == (1, [])
        assert report["wall_s"] < time.monotonic() - began
