"""What `stepring serve` says of the jobs that send to it."""

import os
import time
from dataclasses import replace
from pathlib import Path

import pytest

import stepring
from stepring.diagnosis.rules._rules import load_rules
from stepring.live._follower import Follower
from stepring.model.report._changes import FindingChange, Origin
from stepring.serve._printer import FindingPrinter
from stepring.serve._watch import Watch
from support.collector import Collector
from support.findings import finding
from support.jobs import Script
from support.live_job import gauge, scraped, slow_job, told
from support.processes import helpers, run_stepring, wait_until
from support.serving import PORTS, serve_process

STRAGGLER = {"type": "straggler", "rank": "1", "phase": "DATA", "observer": "serve"}


def line_with(words, server):
    return next(line for line in server.process.stdout if words in line)


def test_a_straggler_is_printed_scraped_and_forwarded_and_no_finding_is_stored(tmp_path):
    env = {"OTEL_METRIC_EXPORT_INTERVAL": "200"}
    with (
        Collector() as collector,
        serve_process("--forward", collector.endpoint, env=env) as server,
        slow_job({"STEPRING_ENDPOINT": server.http}) as job,
    ):
        record = collector.wait_for(lambda: told(collector, type="straggler"))[0]
        assert (record["rank"], record["phase"], record["observer"]) == (1, "DATA", "serve")
        assert f"job [straggler, new] {record['summary']}" in line_with("straggler", server)
        wait_until(lambda: scraped(server.http, "stepring_finding_active", **STRAGGLER) == [1])
        collector.wait_for(lambda: 1 in gauge(collector, "stepring_finding_active", **STRAGGLER))
        assert job.finish() == ""
        wait_until(lambda: not helpers(tmp_path))
        server.process.terminate()
        assert server.process.wait() == 0
    assert not collector.logs
    served, source = (stepring.open_run(f"{at}/job").report() for at in ("served", "stepring-runs"))
    assert served["events"] == source["events"]


@pytest.mark.stress
def test_a_hang_is_reported_through_the_server_while_it_lasts(tmp_path):
    with (
        Collector() as collector,
        serve_process("--forward", collector.endpoint) as server,
        slow_job({"STEPRING_ENDPOINT": server.grpc, "STEPRING_PROTOCOL": "grpc"}) as job,
    ):
        collector.wait_for(lambda: told(collector, type="straggler"))
        step = job.hang()
        hang = collector.wait_for(lambda: told(collector, type="hang"), 60)[0]
        assert (hang["rank"], hang["step"], hang["phase"]) == (1, step, "FORWARD")
        assert hang["ongoing"]
        assert hang["summary"] in line_with("[hang, new]", server)
        collector.wait_for(lambda: any(gauge(collector, "stepring_hang_seconds")))
        job.resume()
        collector.wait_for(lambda: told(collector, id=hang["id"], change="ended"))
        wait_until(lambda: scraped(server.http, "stepring_hang_seconds") == [0])
        job.finish()
        wait_until(lambda: not helpers(tmp_path))


@pytest.mark.parametrize(
    ("flags", "words"),
    [(("--rules", "rules.yaml"), "rule 'broken'"), (("--forward", "ftp://x"), "--forward must")],
)
def test_a_bad_rule_or_endpoint_is_refused_at_start_up(flags, words):
    Path("rules.yaml").write_text("rules:\n  - {id: broken, when: 1 +}\n")
    result = run_stepring("serve", "--dir", "served", *PORTS, *flags, code=1, timeout=30)
    assert words in result.stderr
    assert not os.path.exists("served")


def write_run(name, start=0):
    os.makedirs(f"served/{name}", exist_ok=True)
    with Script(f"served/{name}", start) as script:
        script.batches(start, *range(start + 1, start + 15))
        script.end(start + 15)


def test_only_runs_that_are_written_to_are_read_and_old_windows_are_not_repeated(monkeypatch):
    write_run("old")
    write_run("deduplicator")
    for path in Path("served/old").rglob("*"):
        os.utime(path, (time.time() - 7200,) * 2)
    reads, heard, read = [], [], Follower.read
    monkeypatch.setattr(Follower, "read", lambda s: reads.append(s.path) or read(s))
    monkeypatch.setattr("stepring.serve._watch.rest_after", lambda _: 0)
    watch = Watch("served", load_rules(window=5))
    watch.listeners.append(lambda *_: 1 / 0)
    watch.listeners.append(lambda name, window, _: heard.append((name, window.table.steps[0])))

    def settle():
        reads.clear()
        for _ in range(10):
            watch.look()
        return reads

    assert settle() == ["served/deduplicator"] * 2
    assert heard == []
    write_run("new")
    assert settle() == ["served/new"] * 2
    assert heard[:2] == [("new", 3), ("new", 8)]
    assert len(set(heard)) == len(heard)
    write_run("old", start=100)
    assert settle() == ["served/old"] * 2
    assert settle() == []


def test_the_terminal_gets_plain_text_and_a_reader_that_stops_holds_nothing_up():
    stall = finding(type="stall", summary="\x1b[2J" + "x" * 2000, advice="Look\nagain.")
    stall = replace(stall, cause="gc", stack=("a.py:1 \x1b",))
    origin, change = Origin({"stepring.run": "job"}, "serve", False), FindingChange("new", stall)
    reader, writer = os.pipe()
    printer = FindingPrinter(writer)
    printer.show(origin, [change] * 1000)
    text = os.read(reader, 1 << 22).decode()
    assert "job [stall, gc, new] \\x1b[2Jxx" in text
    assert "xx\n    Look\\nagain.\n    Rank 1:\n      a.py:1 \\x1b\n" in text
    printer.show(origin, [change])
    missed = 1000 - text.count("[stall")
    assert os.read(reader, 1 << 22).startswith(b"(%d findings could not be printed.)" % missed)
    os.close(reader)
    os.close(writer)
