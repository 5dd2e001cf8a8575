"""DFAnalyzer's ZeroMQ streams, over real sockets."""

import contextlib
import json
import os
import shutil
import sys
from pathlib import Path

import jsonschema
import pytest
import zmq

import stepring
from stepring.diagnosis.rules._rules import load_rules
from stepring.live._follower import follow
from stepring.serve import _zeromq
from stepring.serve._zeromq import serving_zeromq
from stepring.serve._zeromq_store import TraceStore
from support.jobs import Script
from support.processes import wait_until
from support.serving import serve_process
from support.traces import CURRENT, OLDER, TOTALS, Tracer, steps_of, totals

MB = 1 << 20


@pytest.fixture
def socket_of():
    with zmq.Context() as context, contextlib.ExitStack() as stack:
        context.linger, context.rcvtimeo = 0, 20_000
        yield lambda kind: stack.enter_context(context.socket(kind))


def serving(pull=None, push=None, run=None, ranks=None):
    return serving_zeromq("served", pull, push, run, ranks, 64 * MB)


def frame(lines):
    return "\n".join(lines).encode()


def report():
    return stepring.open_run("served/job").report()


def store(ranks=None):
    return TraceStore("served/job", ranks, 64 * MB)


def windows():
    """Those of an input-bound job, as a listener gets them."""
    with Script("run", 0) as rank:
        for at in range(0, 120, 3):
            rank.span("DATA", at, at + 2)
            rank.span("BATCH", at + 2, at + 3)
        rank.end(120)
    seen = []
    run = follow("run")
    run.diagnose(run.read().use, lambda *window: seen.append(window))
    return seen


@pytest.mark.parametrize("names", [OLDER, CURRENT])
def test_lines_sent_one_at_a_time_give_the_totals_and_steps_of_the_file(names, socket_of):
    with serving("0", run="job") as streams:
        assert streams.pull.startswith("tcp://127.0.0.1:")
        sender = socket_of(zmq.PUSH)
        sender.connect(streams.pull)
        for pair in zip(
            Tracer(8, "a").train(names).lines, Tracer(8, "b").train(names).lines, strict=True
        ):
            for line in pair:
                sender.send_string(line)
        wait_until(
            lambda: (
                os.path.isdir("served/job/journal")
                and [row["state"] for row in report()["per_rank"]] == ["finished"] * 2
            )
        )
    assert [row["host"] for row in report()["per_rank"]] == ["a", "b"]
    assert (totals(report()), totals(report(), 1), report()["complete"]) == (TOTALS, TOTALS, True)
    assert report()["time_s"].items() >= {"productive": 12, "input": 5, "checkpoint": 2}.items()
    for name in ("DATA", "BATCH", "FORWARD"):
        assert steps_of(stepring.open_run("served/job"), name) == [0, 1, 2, 3, 4, 5]


def test_a_batch_is_written_once_its_wait_has_come_and_an_unseen_rank_is_named():
    lines, traces = Tracer(1).train().lines, store(ranks=2)
    traces.add(frame(lines[:9]), now=0)  # the second batch, without its wait
    traces.save(now=5)
    assert totals(report())["BATCH"] == (1, 2)
    traces.add(frame(lines[9:10]), now=5)
    traces.save(now=5)
    assert (totals(report())["BATCH"], totals(report())["DATA"]) == ((2, 4), (2, 2))
    assert report()["state"] != "finished"
    assert report()["diagnosis"]["unseen_ranks"] == [1]


def test_workers_are_children_and_a_rank_line_gives_the_rank():
    trainer, worker, traces = Tracer(10), Tracer(11, ppid=10), store()
    trainer.add("dftracer", "PR", {"name": "rank", "value": "3"}, ph="M")
    worker.span("data", "item", 2, 3)
    *most, end = trainer.train().lines
    traces.add(frame([*most, *worker.end(4).lines, end]), now=0)
    assert (report()["ranks"], totals(report(), 3)["item"]) == ([3], (1, 1))


def test_a_restarted_server_takes_up_each_rank_and_stores_no_trace_twice():
    first, second = Tracer(1).train().lines, Tracer(2).train().lines
    traces = store()
    traces.add(frame(first[:10] + second[:10]), now=0)
    traces.save(now=0, everything=True)
    store().add(frame(second[10:] + first[10:]), now=0)
    traces = store()
    traces.add(frame(first), now=0)
    traces.save(now=0)
    assert (totals(report()), totals(report(), 1), report()["attempts"]) == (TOTALS, TOTALS, 1)
    assert report()["events"]["doubled"] == sum(count for count, _ in TOTALS.values())


def test_bad_lines_are_counted_and_what_is_held_is_written_at_the_end(socket_of, capsys):
    lines = Tracer(1).train().lines
    misdated = json.dumps(json.loads(lines[2]) | {"ts": 0})
    with serving("0", run="job") as streams:
        sender = socket_of(zmq.PUSH)
        sender.connect(streams.pull)
        sender.send(frame([*lines[:8], '{"ph": "X"}', misdated, "[" * 5000]) + b"\n{\xff}")
        wait_until(Path("served/job/import.json").exists)
    assert (report()["events"]["bad_records"], report()["complete"]) == (4, False)
    assert totals(report())["FORWARD"] == (2, 2)
    assert "a trace line was left out" in capsys.readouterr().err


def test_a_frame_over_the_limit_is_refused_and_told(socket_of, capsys, monkeypatch):
    monkeypatch.setattr(_zeromq, "MAX_FRAME_BYTES", 1000)
    with serving("0", run="job") as streams:
        sender = socket_of(zmq.PUSH)
        sender.connect(streams.pull)
        sender.send(frame(Tracer(1).train().lines))
        wait_until(lambda: "which is refused" in capsys.readouterr().err)
    assert not os.path.exists("served/job")


def test_with_no_consumer_envelopes_are_dropped_counted_and_told(capsys):
    window, facts = windows()[0]
    with serving(push=f"ipc://@stepring-test-{os.urandom(6).hex()}") as streams:
        for _ in range(3):
            streams("job", window, facts)
    assert "3 fact envelopes could not be sent" in capsys.readouterr().err


def test_a_consumer_that_never_reads_does_not_hold_up_the_server(socket_of, monkeypatch):
    monkeypatch.setattr(_zeromq, "_LINGER_S", 0)
    window, facts = windows()[0]
    consumer = socket_of(zmq.PULL)
    consumer.rcvhwm, consumer.rcvbuf = 1, 4096
    with serving(push=str(consumer.bind_to_random_port("tcp://127.0.0.1"))) as streams:
        wait_until(lambda: streams("job", window, facts) or consumer.poll(0))
        before = streams.dropped
        wait_until(
            lambda: [streams("job", window, facts) for _ in range(500)] and streams.dropped > before
        )


def test_serve_takes_trace_lines_and_sends_the_facts_about_them(socket_of):
    consumer, sender = socket_of(zmq.PULL), socket_of(zmq.PUSH)
    port = consumer.bind_to_random_port("tcp://127.0.0.1")
    inlet = f"ipc://@stepring-test-{os.urandom(6).hex()}"
    flags = ("--zmq-in", inlet, "--zmq-out", str(port), "--zmq-run", "job", "--zmq-ranks", "2")
    with serve_process(*flags):
        sender.connect(inlet)
        sender.send(frame(line for pid in (1, 2) for line in Tracer(pid).train(steps=30).lines))
        metadata, envelope = map(json.loads, consumer.recv_multipart())
    assert metadata == {
        "artifact_type": "analysis_facts",
        "schema_version": "analyzer.fact-envelope.v1",
        "fact_count": len(envelope["facts"]),
    }
    (fact,) = (each for each in envelope["facts"] if each["fact_type"] == "input_bound")
    assert (fact["window"]["run_id"], fact["scope"]["layer"]) == ("job", "fetch_data")
    assert fact["provenance"]["rule_id"] in {rule.id for rule in load_rules().rules}
    assert fact["window"]["t0_ns"] < fact["window"]["t1_ns"]


@pytest.mark.parametrize(
    ("terms", "message"),
    [
        ({"pull": "udp://127.0.0.1:1"}, "--zmq-in must be PORT"),
        ({"push": "70000"}, "--zmq-out must be PORT"),
        ({"pull": "0", "ranks": 0}, "--zmq-ranks must be from 1"),
        ({"run": "job"}, "give it too"),
    ],
)
def test_a_bad_flag_is_named(terms, message):
    with pytest.raises(ValueError, match=message), serving(**terms):
        pass


def test_a_port_in_use_and_a_missing_extra_say_what_to_do(monkeypatch):
    with serving("0") as streams, pytest.raises(OSError, match="Give another --zmq-in"):  # noqa: SIM117
        with serving(streams.pull):
            pass
    monkeypatch.setitem(sys.modules, "zmq", None)
    with pytest.raises(ImportError, match="pip install pyzmq"), serving("0"):
        pass


@pytest.mark.stress
def test_envelopes_are_valid_against_dfanalyzers_own_schema():
    if (program := shutil.which("dfanalyzer")) is None:
        pytest.skip("dfanalyzer, from dftracer-analyzer, is not on the PATH")
    pattern = "lib/*/site-packages/dftracer/analyzer/**/analyzer.fact-envelope.v1.schema.json"
    (schema,) = Path(program).parents[1].glob(pattern)
    seen = windows()
    facts = seen[0][1]
    assert facts
    for window in [*seen, (seen[0][0], []), (None, facts)]:
        _, envelope = _zeromq.envelope_frames("job", *window)
        jsonschema.validate(json.loads(envelope), json.loads(schema.read_text()))
