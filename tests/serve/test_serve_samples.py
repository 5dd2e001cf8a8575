"""Samples reach `stepring serve`, and no back end that did not ask for them."""

import os
from pathlib import Path

import pytest

import stepring
from stepring import _core
from stepring.config._destinations import PROTOCOLS, resolve_destinations
from stepring.otlp._delivery import send_run
from stepring.serve import _limits
from stepring.serve._access import Access
from stepring.serve._limits import RefusalError
from stepring.serve._server import serving
from stepring.serve._store import Store
from support.collector import Collector, Fail
from support.nvml import StandInGpus
from support.processes import helpers, run_script, run_stepring, wait_until
from support.samples import restarted_job

JOB = """
    import time
    import stepring

    with stepring.start(run="job", dir="source", sample_interval=0.1) as recorder:
        while not (stepring.open_run(recorder.path).report()["energy"] or {}).get("used_j"):
            with recorder.span("BATCH"):
                time.sleep(0.05)
            recorder.flush()
"""


def report(path):
    return stepring.open_run(path).report()


def send(url, protocol=None, **options):
    destinations = resolve_destinations(url, protocol, {})
    return send_run(os.path.abspath("job"), destinations, lambda *_: None, **options)


def samples_in(collector):
    return [each for each in collector.logs if "stepring.rank" not in each.resource]


@pytest.fixture
def source():
    restarted_job("job", **{"stepring.run": "job"})
    expected = report("job")
    assert expected["energy"]["lost_j"] > 0
    return expected


@pytest.fixture
def server():
    with serving(os.path.abspath("served"), "127.0.0.1", 0, 0, Access(None), 1 << 30) as urls:
        yield urls


def test_a_live_job_gives_the_server_its_devices_and_energy(server, tmp_path):
    gpus = StandInGpus(tmp_path, count=1)
    env = gpus.env | {"CUDA_VISIBLE_DEVICES": "0", "STEPRING_ENDPOINT": server.http}
    env["OTEL_RESOURCE_ATTRIBUTES"] = "host.name=renamed"
    assert run_script(JOB, env=env).stderr == ""
    wait_until(lambda: not helpers(tmp_path))
    expected = report("source/job")
    assert expected["energy"]["used_j"] > 0
    assert report("served/job") == expected

    run_stepring("export", "served/job", "-o", "lines.jsonl")
    run_stepring("import", "lines.jsonl", "-o", "copy")
    assert report("copy") == expected


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_stored_run_gives_the_server_the_same_report_however_often_it_is_sent(
    protocol, source, server
):
    url = server.grpc if protocol == "grpc" else server.http
    send(url, protocol, samples=False)
    assert report("served/job")["energy"] is None
    assert send(url, protocol)[1:] == (0, "")
    assert report("served/job") == source
    assert send(url, protocol).delivered == 0
    send(url, protocol, again=True)
    assert report("served/job") == source


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_another_back_end_sees_one_empty_request_and_no_sample(protocol, source):
    with Collector(protocol) as collector:
        totals = send(collector.endpoint, protocol)
    assert "--samples" in totals.message
    assert len(collector.logs) == source["events"]["recorded"]
    assert sum(not request.items for request in collector.requests) == 1


def test_a_back_end_that_refuses_an_empty_request_has_rejected_nothing(source):
    with Collector() as collector:
        send(collector.endpoint)
        collector.default = Fail(422)
        assert send(collector.endpoint) == (0, 0, "")


def test_samples_that_are_asked_for_pass_through_a_collector(source, monkeypatch):
    monkeypatch.setenv("STEPRING_SEND_SAMPLES", "true")
    with Collector() as collector:
        send(collector.endpoint)
    samples = samples_in(collector)
    assert {each.name for each in samples} == {"METRIC", "gpu", "link", "rank"}
    assert all(each.attributes["stepring.synthetic"] for each in samples)

    Path("served").mkdir()
    store = Store(os.path.abspath("served"), 1 << 30)
    for request in reversed(collector.requests):  # so the samples come before their run
        if request.signal == "logs":
            assert store.export("logs", request.message.SerializeToString()) == b""
    assert report("served/job") == source


def test_samples_make_no_run_past_the_servers_limit(source, monkeypatch):
    monkeypatch.setattr(_limits, "MAX_RUNS", 0)
    Path("served").mkdir()
    folder = os.path.abspath("job/samples")
    request, _, _ = _core.OtlpFeed(folder, _core.list_streams(folder)[0], "logs", 0).next()
    with pytest.raises(RefusalError, match="runs"):
        Store(os.path.abspath("served"), 1 << 30).export("logs", request)
    assert os.listdir("served") == []
