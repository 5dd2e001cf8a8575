"""What scripted jobs' lost time is put down to. Steps take 90 ms, and the first begins at 1 s."""

import numpy as np
import pytest

import stepring
from support.ddp import FOREVER, Job
from support.samples import Meter

LATER = range(100, 300)


def findings(path, **options):
    found = stepring.open_run(path, **options).report()["findings"]
    return [each for each in found if each["type"] != "compute_bound"]


def causes(path):
    return [(each["type"], each["rank"], each["cause"]) for each in findings(path)]


def inside(job, name, seconds, phase="FORWARD", *, idle=lambda *_: 0, **attributes):
    """A delay of `seconds(rank, step)` in a span, and of `idle(rank, step)` in none."""

    def delay(rank, step, now_in):
        if now_in != phase:
            return 0
        if spent := seconds(rank, step):
            job.emit(rank, f"{name}_START", **attributes)
            job.scripts[rank].emit(job.now[rank] + spent, f"{name}_END")
        return spent + idle(rank, step)

    return delay


@pytest.mark.parametrize("phase", ["DATA", "FORWARD", "OPTIMIZER"])
@pytest.mark.parametrize(
    ("ranks", "seconds", "expected"),
    [
        (1, lambda r, s: 0.4 * (s == 150), ("stall", 0)),
        (3, lambda r, s: 0.4 * (r == 1 and s == 150), ("stall", 1)),
        (3, lambda r, s: 0.4 * (r == 1 and s == 42), ("stall", 1)),  # a window's last step
        (1, lambda r, s: 0.15 * (s % 8 == 0), ("stall", 0)),
        (3, lambda r, s: 0.03 * (r == 2), ("straggler", 2)),
        (2, lambda r, s: 0.04 * (r == s % 2), ("straggler", None)),
        (8, lambda r, s: 0.04 * (r == s % 8), ("straggler", None)),
    ],
)
def test_collections_are_the_cause_of_what_they_delay(tmp_path, phase, ranks, seconds, expected):
    job = Job(tmp_path, ranks)
    job.train(range(300), inside(job, "GC", seconds, phase, generation=2)).finish()
    found = [each for each in findings(tmp_path) if each["type"] != "input_bound"]
    assert {(each["type"], each["rank"], each["cause"]) for each in found} <= {(*expected, "gc")}
    if found or phase != "DATA":  # a loader that keeps pausing is an input_bound
        assert "of that time went to garbage collection." in found[0]["summary"]
        assert "the longest of generation 2" in found[0]["advice"]


def test_a_collection_is_not_lost_among_a_rank_s_other_stalls(tmp_path):
    job = Job(tmp_path, 1)
    delay = inside(job, "GC", lambda r, s: 0.3 * (s == 60), idle=lambda r, s: 2 * (s == 140))
    job.train(range(200), delay).finish()
    assert causes(tmp_path) == [("stall", 0, None), ("stall", 0, "gc")]


def test_a_slowdown_is_put_down_to_collections_only_if_they_grew(tmp_path):
    for name, grew in (("grew", True), ("steady", False)):
        job = Job(tmp_path / name, 2)
        seconds = lambda r, s, grew=grew: 0.04 * (s in LATER or not grew)  # noqa: E731
        idle = lambda r, s, grew=grew: 0.04 * (s in LATER and not grew)  # noqa: E731
        job.train(range(300), inside(job, "GC", seconds, idle=idle)).finish()
        assert causes(tmp_path / name) == [("slowdown", None, "gc" if grew else None)]


@pytest.mark.parametrize(
    ("seconds", "idle"),
    [
        (lambda r, s: 0.1 * (r == 1 and s == 150), lambda r, s: 0.4 * (r == 1 and s == 150)),
        (
            lambda r, s: 0.05 * (r == 1 and s in (149, 151)),
            lambda r, s: 0.15 * (r == 1 and s == 150),
        ),
        (lambda r, s: 0.2 * (r == 0 and s == 150), lambda r, s: 0.5 * (r == 1 and s == 150)),
        (lambda r, s: 0.04, lambda r, s: 0.03 * (r == 1)),
        (lambda r, s: 0.03 * (r == 1 and s < 80), lambda r, s: 0.03 * (r == 1 and s >= 80)),
    ],
    ids=["too short", "other steps", "another rank", "every rank", "a few windows"],
)
def test_collections_that_do_not_explain_a_delay_are_not_its_cause(tmp_path, seconds, idle):
    job = Job(tmp_path, 3)
    job.train(range(300), inside(job, "GC", seconds, idle=idle)).finish()
    (finding,) = findings(tmp_path)
    assert (finding["rank"], finding["cause"]) == (1, None)
    assert "cause_share" not in finding["evidence"]


@pytest.mark.parametrize(("collecting", "cause"), [({1}, "gc"), ({0, 1}, None)])
def test_short_collections_count_though_they_are_recorded_in_lumps(tmp_path, collecting, cause):
    job = Job(tmp_path)

    def delay(rank, step, phase):
        if phase == "FORWARD" and rank in collecting and step % 3 != rank:
            job.emit(rank, "SHORT_GC", count=30, seconds=0.021)
        return 0.014 * (phase == "FORWARD") * rank

    job.train(range(200), delay).finish()
    assert causes(tmp_path) == [("straggler", 1, cause)]


def test_a_recompile_on_every_rank_is_named_with_its_reason(tmp_path):
    reason = "tensor 'x' size mismatch at index 0. expected 8, actual 9\x1b[2J"
    job = Job(tmp_path, 4)
    seconds = lambda r, s: 2.0 * (s in (0, 150, 200))  # noqa: E731
    about = {"function": "forward", "recompile": True, "reason": reason}
    job.train(range(300), inside(job, "COMPILE", seconds, **about)).finish()
    (finding,) = findings(tmp_path)
    assert (finding["steps"], finding["cause"]) == ([[150, 150], [200, 200]], "compile")
    assert finding["summary"].endswith("100% of that time went to recompiling forward.")
    assert finding["advice"].startswith(f"2 recompiles took 4 s: {reason[:-4]}\\x1b[2J. ")


def test_a_recompile_and_its_lazy_backward_count_as_one(tmp_path):
    job = Job(tmp_path, 1)

    def delay(rank, step, phase):
        stage = {"FORWARD": "dynamo", "BACKWARD": "lazy_backward"}.get(phase)
        about = {"function": "f", "recompile": True, "stage": stage}
        span = inside(job, "COMPILE", lambda *_: float(step == 50), phase, **about)
        return span(rank, step, phase) if stage else 0

    job.train(range(100), delay).finish()
    (finding,) = findings(tmp_path)
    assert finding["advice"].startswith("1 recompile took 2 s.")


def test_a_collection_inside_a_compile_is_the_compile_s(tmp_path):
    job = Job(tmp_path, 1)

    def delay(rank, step, phase):
        if (step, phase) != (50, "FORWARD"):
            return 0
        for after, name in enumerate(("COMPILE_START", "GC_START", "GC_END", "COMPILE_END")):
            job.scripts[0].emit(job.now[0] + (0, 0.1, 0.9, 1)[after], name)
        return 1

    job.train(range(100), delay).finish()
    assert causes(tmp_path) == [("stall", 0, "compile")]


@pytest.mark.parametrize(("compiling", "cause"), [(1, "compile"), (0, None)])
def test_a_hang_in_a_compile_has_that_cause_and_is_in_doubt(tmp_path, compiling, cause):
    job = Job(tmp_path)

    def delay(rank, step, phase):
        if (rank, step, phase) == (compiling, 50, "FORWARD"):
            job.emit(rank, "COMPILE_START", function="f")
            if rank == 0:
                job.emit(rank, "COMPILE_END")
        return FOREVER if (rank, step, phase) == (1, 50, "FORWARD") else 0

    job.train(range(51), delay).time_out(0, 30)
    (hang,) = findings(tmp_path)
    assert (hang["type"], hang["rank"], hang["cause"]) == ("hang", 1, cause)
    assert (hang["confidence"] < 0.5) == bool(cause)


@pytest.mark.parametrize(("others", "cause"), [(False, "allocator_retries"), (True, None)])
def test_allocator_retries_count_where_only_the_slow_steps_have_them(tmp_path, others, cause):
    job = Job(tmp_path)

    def delay(rank, step, phase):
        slow = (rank, phase) == (1, "FORWARD") and step % 2
        if slow or (others and phase == "FORWARD"):
            job.emit(rank, "ALLOCATOR_RETRY", count=2)
        return 0.05 * slow

    job.train(range(200), delay).finish()
    assert causes(tmp_path) == [("straggler", 1, cause)]


def test_a_user_s_advice_stays_ahead_of_the_cause_s(tmp_path):
    job = Job(tmp_path, 1)
    job.train(range(100), inside(job, "GC", lambda r, s: 0.5 * (s == 50))).finish()
    (rules := tmp_path / "rules.yaml").write_text("rules: [{id: stall, advice: Page us.}]")
    assert findings(tmp_path, rules=rules)[0]["advice"].startswith("Page us. 1 collection took")


def sampled(path, ranks, spent, steps=300, **gauges):
    """`spent(rank, step)` gives a delay in FORWARD, and what each counter rises by meanwhile.

    A step also runs for 30 ms, unless that gives more. Counters are sampled once a second.
    """
    job, rises = Job(path, ranks), [[] for _ in range(ranks)]

    def delay(rank, step, phase):
        if phase != "FORWARD":
            return 0
        seconds, counters = spent(rank, step)
        rises[rank].append((job.now[rank], 0.03 + seconds, {"cpu_run": 0.03} | counters))
        return seconds

    job.train(range(steps), delay).finish()
    names = {"cpu_wait", *(name for own in rises for *_, counters in own for name in counters)}
    for rank, own in enumerate(rises):
        starts, lengths, counters = zip(*own, strict=True)
        with Meter(path, f"node-{rank}") as meter:
            for at in np.arange(0.3, max(job.now), 1):
                done = np.clip((at - np.array(starts)) / lengths, 0, 1)
                values = {name: done @ [each.get(name, 0) for each in counters] for name in names}
                values = {f"rank_{name}": float(each) for name, each in (values | gauges).items()}
                meter.rank(float(at), rank, **values)


SHAPES = {
    "straggler": (3, lambda r, s: 0.04 * (r == 1)),
    "stall": (2, lambda r, s: 0.5 * (r == 1 and s == 150)),
    "slowdown": (2, lambda r, s: 0.04 * (s in LATER)),
}
SIGNS = {
    "cpu_contention": ("cpu_wait",),
    "cpu_quota": ("cpu_wait", "cpu_throttled"),
    "io": ("storage_wait", "io_pressure"),
    "memory_pressure": ("storage_wait", "io_pressure", "memory_pressure"),
    None: ("cpu_throttled", "io_pressure", "memory_pressure"),  # its neighbours', while it sleeps
}


def test_a_straggler_s_sleep_is_set_against_its_peers_without_their_wait_for_it(tmp_path):
    def spent(rank, _):  # it is seen blocked in few looks, and the pressure is the host's
        own = {"storage_wait": 0.006, "write_bytes": 1e7} if rank == 1 else {}
        return 0.04 * (rank == 1), own | {"io_pressure": 0.02}

    sampled(tmp_path, 3, spent)
    assert causes(tmp_path) == [("straggler", 1, "io")]


def test_a_wait_for_a_cpu_is_no_cause_where_a_quota_elsewhere_explains_half(tmp_path):
    def spent(rank, step):
        late = 0.04 * (step in LATER)
        return late, {"cpu_wait": late * 0.7} | ({"cpu_throttled": late / 2} if rank else {})

    sampled(tmp_path, 2, spent)
    assert causes(tmp_path) == [("slowdown", None, None)]


@pytest.mark.parametrize("kind", SHAPES)
@pytest.mark.parametrize("cause", SIGNS)
def test_the_host_s_counters_tell_causes_apart(tmp_path, kind, cause):
    ranks, delay = SHAPES[kind]
    spent = lambda *at: (delay(*at), dict.fromkeys(SIGNS[cause], delay(*at)))  # noqa: E731
    sampled(tmp_path, ranks, spent, cpu_quota=0.5, cpu_cores=4)
    (finding,) = findings(tmp_path)
    assert (finding["type"], finding["cause"]) == (kind, cause)
    assert ("allows 0.5 cores" in finding["advice"]) == (cause == "cpu_quota")


@pytest.mark.parametrize("kind", SHAPES)
@pytest.mark.parametrize("computes", [False, True])
def test_a_busy_host_is_not_the_cause_of_a_sleep_or_of_more_work(tmp_path, kind, computes):
    ranks, delay = SHAPES[kind]

    def spent(rank, step):
        busy_s = 0.03 + delay(rank, step) * computes  # with three rivals, throughout
        return delay(rank, step), {"cpu_run": busy_s / 4, "cpu_wait": busy_s * 3 / 4}

    sampled(tmp_path, ranks, spent)
    assert [(each["type"], each["cause"]) for each in findings(tmp_path)] == [(kind, None)]


def test_a_rival_in_the_steps_around_a_sleep_is_not_its_cause(tmp_path):
    def spent(rank, step):
        wait_s = 0.05 * (145 <= step < 156 and step != 150)
        return wait_s + 0.4 * (step == 150), {"cpu_wait": wait_s}

    sampled(tmp_path, 1, spent)
    assert ("stall", 0, None) in causes(tmp_path)


def test_a_long_finding_keeps_its_cause_over_many_windows(tmp_path):
    sampled(tmp_path, 2, lambda r, s: (0.04 * r, {"cpu_wait": 0.04 * r}), steps=2000)
    (finding,) = findings(tmp_path, window=20)
    assert finding["count"] > 90
    assert finding["cause"] == "cpu_contention"
