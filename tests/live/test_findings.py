"""What becomes of findings: changes, series and log records."""

import contextlib
import random
import time

import pytest

import stepring
from stepring import _core
from stepring.config._destinations import resolve_destinations
from stepring.live._changes import ChangeFilter
from stepring.live._finding_series import FindingSeries
from stepring.live._findings import LiveFindings, rest_after
from stepring.live._follower import Follower
from stepring.live._series import RunSeries
from stepring.model.report import StackGroup
from stepring.model.report._changes import FindingChange, Origin
from stepring.model.report._json import to_json
from stepring.otlp._finding_log import MAX_WAITING, FindingLog
from support.collector import PROTOCOLS, Collector, Unauthenticated, Unavailable
from support.ddp import Job
from support.findings import finding
from support.jobs import T0
from support.live_job import told

ORIGIN = Origin({"stepring.run": "job"}, "8", True)


def changes(seen, *findings, since_ns=50):
    return [(each.finding.id, each.change) for each in seen.changes(list(findings), since_ns)]


def test_a_finding_is_told_when_it_appears_and_when_it_has_grown_since_it_was_told():
    seen = ChangeFilter()
    old = finding("old", end_ns=50)
    assert changes(seen, finding(), old) == [("a", "new")]
    assert changes(seen, finding(cost_s=3.0, severity=0.6), old) == []
    assert changes(seen, finding(cost_s=4.0), old) == [("a", "grown")]
    assert changes(seen, finding(cost_s=4.0, severity=0.7), old) == [("a", "grown")]


def test_a_finding_is_told_again_when_its_cause_or_stack_arrives_but_not_as_they_waver():
    seen = ChangeFilter()
    assert changes(seen, finding()) == [("a", "new")]
    assert changes(seen, finding(cause="gc")) == [("a", "explained")]
    assert changes(seen, finding()) == changes(seen, finding(cause="gc")) == []
    assert changes(seen, finding(cause="gc", stack=("a.py:1 f",))) == [("a", "explained")]
    assert changes(seen, finding(cause="gc", stack=("a.py:2 f",))) == []


def test_causes_and_frames_are_a_bounded_series_that_goes_to_zero():
    series = FindingSeries()
    for line in range(100):
        stack = (f"{'x' * 999}.py:{line} f", "site-packages/torch/a.py:1 g")
        points = list(series.points([finding(cause="gc", stack=stack)], {"a"}))
    info = [point for point in points if point.name == "stepring_finding_info"]
    assert [point.value for point in info] == [1] + [0] * 31
    assert info[0].labels == {"type": "straggler", "rank": "1", "phase": "DATA"} | {
        "cause": "gc",
        "frame": "..." + "x" * 149 + ".py:99 f",
    }


@pytest.mark.parametrize("afterwards", [[], [finding(type="hang", cost_s=9.0)]])
def test_the_end_of_a_hang_is_told_once_even_if_it_is_no_longer_listed(afterwards):
    seen = ChangeFilter()
    assert changes(seen, finding(type="hang", ongoing=True), since_ns=500) == [("a", "new")]
    (each,) = seen.changes(afterwards, 500)
    assert (each.change, each.finding.ongoing) == ("ended", False)
    assert changes(seen, *afterwards) == []


def test_512_ranks_through_10_restarts_stay_under_the_limit_and_the_hang_is_among_them():
    findings = [
        finding(f"{attempt}/{rank}", rank=rank, attempt=attempt, cost_s=10.0 + rank)
        for attempt in range(11)
        for rank in range(512)
    ]
    series = FindingSeries()
    list(series.points(findings, set()))
    hang = finding("h", type="hang", rank=None, ongoing=True, evidence={"hang_s": 4.0})
    points = list(series.points([*findings, hang], {"h", "10/0"}))
    values = {(point.name, *point.labels.values()): point.value for point in points}
    assert (
        len(values) == len(points) <= 132 - 32 - 2
    )  # as docs/metrics.md says, less the causes and two counters
    assert {key for point in points for key in point.labels} == {"type", "rank", "phase"}
    assert values["stepring_finding_active", "hang", "DATA"] == 1
    assert values["stepring_hang_seconds",] == 4
    assert values["stepring_finding_active", "straggler", "0", "DATA"] == 1
    assert values["stepring_finding_active", "straggler", "511", "DATA"] == 0
    assert values["stepring_finding_cost_seconds", "straggler", "511", "DATA"] == 11 * 521
    assert values["stepring_omitted_findings",] == 11 * (512 - 31)


def test_a_kind_that_is_no_longer_found_goes_to_zero_and_does_not_vanish():
    series = FindingSeries()
    assert [point.value for point in series.points([finding()], {"a"})] == [1, 0.4, 2, 0, 0]
    assert [point.value for point in series.points([], set())] == [0] * 5


def test_the_diagnosis_rests_longer_the_more_it_costs():
    assert [rest_after(cost) for cost in (0.001, 0.5, 60)] == [1, pytest.approx(9.5), 30]


def watch(run, *, moved_s_ago=0, whole_job=False):
    """The findings of a running rank that began a batch so long ago."""
    about = {"stepring.run": "job", "host.name": "n1", "slurm.node": "n1", "slurm.job.id": "7"}
    appender = _core.Appender(str(run), "a1", about, 1 << 20)
    for name in ("PROCESS_START", "BATCH_START"):
        appender.add(time.time_ns() - moved_s_ago * 10**9, name, 0, {})
    appender.commit(alive_ns=time.time_ns())
    series = RunSeries(Follower(str(run), prefix="" if whole_job else "a", live=True))
    return LiveFindings(series, since_ns=0, log=None, warn=pytest.fail)


def test_the_diagnosis_has_no_time_to_spare_once_a_rank_has_stood_still(tmp_path):
    assert watch(tmp_path, moved_s_ago=3).update().calm_s < 0


@pytest.mark.parametrize("whole_job", [False, True])
def test_the_findings_of_a_whole_job_name_no_node(tmp_path, whole_job):
    findings = watch(tmp_path, whole_job=whole_job)
    findings.update()
    node = set() if whole_job else {"host.name", "slurm.node"}
    assert findings.origin.resource.keys() == {"stepring.run", "slurm.job.id", *node}


@contextlib.contextmanager
def log_to(collector, problems):
    destinations = resolve_destinations(collector.endpoint, collector.protocol, {})
    log = FindingLog(destinations["logs"], problems.append)
    yield log
    log.stop()


def test_a_record_has_the_cause_and_bounded_stacks():
    stack = ("train.py:8 main", *["site-packages/torch/a.py:1 g"] * 500)
    groups = tuple(StackGroup((rank,), False, stack) for rank in range(100))
    with Collector("http/protobuf") as collector, log_to(collector, []) as log:
        log.add(ORIGIN, [FindingChange("new", finding(cause="gc", stack=stack, stacks=groups))])
        collector.wait_for(lambda: collector.findings)
    (record,) = told(collector)
    assert record["cause"] == "gc"
    assert record["stack"] == [stack[0], "... 469 frames", *stack[-31:]]
    assert len(record["stacks"]) == 6
    assert record["stacks"][1].split("\n") == ["Rank 1", stack[0], "... 493 frames", *stack[-7:]]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_the_official_decoder_reads_a_findings_record(protocol):
    given = to_json(finding()) | {"evidence": None}
    hang = finding("h", type="hang", severity=1.0, ongoing=True)
    with Collector(protocol) as collector, log_to(collector, []) as log:
        log.add(
            ORIGIN,
            [
                FindingChange("new", finding()),
                FindingChange("new", hang),
                FindingChange("ended", hang),
            ],
        )
        slow, begun, ended = collector.wait_for(lambda: collector.findings)
    assert told(collector)[0] == {
        **{key: value for key, value in given.items() if value is not None},
        "steps": ["3-40", "44"],
        "evidence.delay_s": 0.03,
        "stepring.synthetic": True,
        "change": "new",
        "observer": "8",
        "partial": True,
    }
    assert (slow.body, slow.resource) == ("Rank 1 is slow.", ORIGIN.resource)
    levels = [(each.severity_number, each.severity_text) for each in (slow, begun, ended)]
    assert levels == [(13, "WARN"), (17, "ERROR"), (9, "INFO")]
    assert "may be a rank elsewhere" in begun.body


def test_the_latest_records_outlast_an_outage_and_the_rest_are_counted():
    problems = []
    with Collector() as collector, log_to(collector, problems) as log:
        collector.script(Unavailable())
        log.add(ORIGIN, [FindingChange("new", finding(str(key))) for key in range(MAX_WAITING + 3)])
        collector.wait_for(lambda: collector.findings)
        assert [int(each["id"]) for each in told(collector)] == list(range(3, MAX_WAITING + 3))
        assert log.unsent == {"job": 3}

        collector.script(Unauthenticated())
        log.add(ORIGIN, [FindingChange("new", finding())])
        collector.wait_for(lambda: log.unsent == {"job": 4})
    assert ["503" in problems[0], "401" in problems[1]] == [True, True]


@pytest.mark.parametrize("seed", range(4))
def test_the_last_live_findings_are_those_of_the_report(tmp_path, seed):
    rng = random.Random(seed)
    hosts = [(f"node-{rank}", rng.choice([0, 0, -20, 1800])) for rank in range(4)]
    follower = Follower(str(tmp_path), live=True)

    def look():
        return to_json(follower.diagnose(follower.read().use).findings)

    def delay(rank, step, phase):
        slow = (rank, phase) == (seed, "DATA") and 60 <= step < 200
        return 0.04 * slow + 2 * ((rank, step, phase) == (1, 250, "FORWARD"))

    for start, steps in ((-200, range(300)), (-100, range(280, 400))):
        begins, about = (time.time_ns() - T0) / 1e9 + start, {"stepring.world_size": "4"}
        job = Job(tmp_path, start=begins, hosts=hosts, seed=seed, about=about)
        while steps:
            some = rng.randrange(1, 40)
            job.train(steps[:some], delay)
            steps = steps[some:]
            for script in job.scripts:  # each host's events arrive in turn
                script.appender.commit(alive_ns=script.appender.latest_ns)
                look()
        job.kill(2) if start == -200 else job.finish()
        live = look()
    assert {"straggler", "stall"} <= {each["type"] for each in live}
    report = stepring.open_run(tmp_path).report()
    assert live == report["findings"]

    series = RunSeries(follower)
    LiveFindings(series, since_ns=0, log=None, warn=pytest.fail).update()
    points = {(p.name, p.labels.get("kind")): p.value for p in series.collect().points}
    assert points["stepring_net_goodput_ratio", None] == pytest.approx(report["net_goodput"])
    assert points["stepring_net_goodput_partial", None] == 0
    lost = {kind: s for (name, kind), s in points.items() if name == "stepring_loss_seconds" and s}
    assert lost == pytest.approx(report["loss_s"])
