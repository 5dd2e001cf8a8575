"""Programs written for the SDK, through the recorder, to a collector on loopback."""

import json
import os
import pickle
import re
import time
from concurrent.futures import Future
from pathlib import Path

import pytest

import stepring
from stepring.config._destinations import resolve_destinations
from stepring.hyperpod import (
    AutoInstrumentor,
    Config,
    ExporterType,
    FrameworkType,
    ManualInstrumentor,
    OTLPConfig,
)
from stepring.hyperpod._auto import lightning_callback
from stepring.otlp._delivery import send_run
from support.collector import Collector, Hang
from support.journal import events, own_events
from support.processes import helpers, json_lines, run_script, start_script, wait_until, warnings_in

RUN = "stepring-runs/llama"
MS = 1_000_000


@pytest.fixture
def collector(monkeypatch):
    monkeypatch.setenv("JOB_NAME", "llama")
    monkeypatch.setenv("STEPRING_SHUTDOWN_TIMEOUT", "60")
    with Collector("grpc") as collector:
        yield collector


def config_for(collector, **more):
    otlp = OTLPConfig(endpoint=f"127.0.0.1:{collector.port}", timeout=30)
    return Config(exporters=[ExporterType.OTLP], otlp_config=otlp, **more)


def by_span(collector):
    spans = {}
    for record in collector.logs:
        spans.setdefault(record.attributes["span_id"], []).append(record)
    return list(spans.values())


def told(collector, prefix):
    """For each span, the body and global step of each record."""
    return [
        [(record.body, record.attributes.get("global_step")) for record in span]
        for span in by_span(collector)
        if span[0].body.startswith(prefix)
    ]


def saved(step):
    return [(f"CHECKPOINT_{part}", step) for part in ("START", "SYNC_END", "ASYNC_END")]


def check_wire(collector, processes=1):
    assert {request.signal for request in collector.requests} == {"logs"}
    assert len({record.attributes["trace_id"] for record in collector.logs}) == processes
    for record in collector.logs:
        attributes = record.attributes
        assert attributes["job_name"] == "llama"
        assert re.fullmatch("[0-9a-f]{32}", attributes["trace_id"])
        assert re.fullmatch("[0-9a-f]{16}", attributes["span_id"])
        assert attributes["trace_id"] == record.trace_id.hex()
        assert attributes["span_id"] == record.span_id.hex()
        assert not any("hyperpod" in key for key in attributes | record.resource)
    for span in by_span(collector):
        milliseconds = [record.time_unix_nano // MS for record in span]
        assert milliseconds == sorted(set(milliseconds))


def test_a_manual_loop_is_sent_in_the_agents_format_now_and_later(collector):
    manual = ManualInstrumentor.create(config_for(collector))

    @manual.training_decorator("BATCH")
    def batch():
        manual.emit_event("LR_CHANGED", lr=0.5, job_name="other", span_id=7)
        return "loss"

    for _ in range(200):
        with manual.training_context_manager("BATCH"):
            pass
    assert batch() == "loss"
    manual.emit_event("CHECKPOINT_START", global_step=1000)
    manual.emit_event("CHECKPOINT_SYNC_END")
    manual.emit_event("CHECKPOINT_ASYNC_END")
    manual.emit_event("CHECKPOINT_SAVED", global_step=1000)
    manual.close()
    manual.close()

    check_wire(collector)
    assert told(collector, "BATCH") == [[("BATCH_START", n), ("BATCH_END", n)] for n in range(201)]
    assert told(collector, "CHECKPOINT") == [saved(1000), [("CHECKPOINT_SAVED", 1000)]]
    assert told(collector, "LR") == [[("LR_CHANGED", 200)]]
    assert [record.attributes["lr"] for record in collector.logs if record.body[0] == "L"] == [0.5]

    # The journal's times stay true, and the wire's do not drift from them.
    pairs = list(zip(events(RUN), collector.logs, strict=True))
    shifts = [record.time_unix_nano - event["time_ns"] for event, record in pairs]
    assert min(shifts) == 0 < max(shifts) <= 2 * MS

    with Collector("grpc") as later:
        send_run(RUN, resolve_destinations(later.endpoint, "grpc", {}), lambda *_: None)
    assert [record.message for record in later.logs] == [each.message for each in collector.logs]
    assert later.spans == []


@pytest.mark.usefixtures("stacks")
def test_a_stack_is_sent_since_a_receiver_takes_a_gap_in_the_numbers_for_a_loss(collector):
    instrumentor = ManualInstrumentor.create(config_for(collector))
    for step in range(20):
        with instrumentor.training_context_manager("BATCH"):
            time.sleep(0.01)
            if step == 18:
                wait_until(lambda: "PYTHON_STACK" in (each["event"] for each in events(RUN)))
    instrumentor.close()
    check_wire(collector)
    numbers = sorted(record.attributes["stepring.sequence"] for record in collector.logs)
    assert numbers == list(range(len(events(RUN))))


def test_only_a_synchronous_save_that_worked_gets_a_made_up_async_end(collector):
    manual = ManualInstrumentor.create(config_for(collector))
    with stepring.start() as recorder:
        with recorder.checkpoint(1):
            pass
        future = Future()
        with recorder.checkpoint(2) as checkpoint:
            checkpoint.until(future)
        future.set_result(None)
        with pytest.raises(OSError, match="full"), recorder.checkpoint(3):
            raise OSError("full")
    manual.close()

    check_wire(collector)
    assert told(collector, "CHECKPOINT") == [saved(1), saved(2), saved(3)[:2]]
    (made_up,) = [each for each in collector.logs if "stepring.synthetic" in each.attributes]
    sync_end = collector.logs[collector.logs.index(made_up) - 1]
    assert made_up.time_unix_nano - sync_end.time_unix_nano == MS
    assert [event["event"] for event in events(RUN)].count("CHECKPOINT_ASYNC_END") == 1


def record_a_batch(config):
    manual = ManualInstrumentor.create(config)
    with manual.training_context_manager("BATCH"):
        pass
    return manual


def test_other_ranks_keep_a_journal_and_never_wait_for_the_collector(collector, monkeypatch, capfd):
    collector.default = Hang()
    monkeypatch.setenv("STEPRING_SHUTDOWN_TIMEOUT", "2")
    first = """
        import sys
        from stepring.hyperpod import *

        otlp = OTLPConfig(endpoint=sys.argv[1], timeout=30)
        manual = ManualInstrumentor.create(Config(exporters=["otlp"], otlp_config=otlp))
        sys.stdin.read()
    """
    with start_script(first, f"127.0.0.1:{collector.port}") as rank_0:
        collector.wait_for(lambda: collector.requests)  # their flusher's exporter is now stuck
        monkeypatch.setenv("RANK", "1")
        manual = record_a_batch(config_for(collector))
        with stepring.start() as recorder:
            assert recorder.flush(20)
        manual.close()
        rank_0.communicate("")

    assert warnings_in(capfd.readouterr().err) == []
    assert [(event["rank"], event["event"]) for event in own_events(RUN)] == [
        (1, "BATCH_START"),
        (1, "BATCH_END"),
    ]
    with Collector("grpc") as later:
        send_run(RUN, resolve_destinations(later.endpoint, "grpc", {}), lambda *_: None)
    assert {record.resource["stepring.rank"] for record in later.logs} == {0}


def test_all_ranks_can_be_exported_each_with_its_own_trace(collector, monkeypatch):
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        record_a_batch(config_for(collector, all_ranks=True)).close()
    check_wire(collector, processes=2)
    assert len(told(collector, "BATCH")) == 2


def test_without_a_job_name_the_runs_name_stands_in(collector, monkeypatch):
    monkeypatch.delenv("JOB_NAME")
    monkeypatch.setenv("STEPRING_RUN", "llama")
    record_a_batch(config_for(collector)).close()
    check_wire(collector)


def test_events_are_printed_by_default(capfd):
    record_a_batch(None).close()
    assert "BATCH_END" in [line["event"] for line in json_lines(capfd.readouterr().out)]


def test_joining_an_ordinary_recorder_warns_and_records_on(collector, capfd):
    with stepring.start():
        record_a_batch(config_for(collector)).close()
    (warning,) = warnings_in(capfd.readouterr().err)
    assert "wire format are not used" in warning
    assert (len(own_events(RUN)), collector.requests) == (2, [])


@pytest.mark.parametrize("source", ["adapter", "started", "file"])
def test_a_lightning_callback_carries_the_configuration_through_pickle(collector, source):
    from support.lightning_job import Model, loader, pl, trainer

    file = Path("sagemaker-hyperpod-observability.json")
    if source == "file":
        otlp = {"endpoint": f"127.0.0.1:{collector.port}"}
        file.write_text(json.dumps({"exporters": ["otlp"], "otlp_config": otlp}))
        callback = lightning_callback()
        file.unlink()
    else:
        auto = AutoInstrumentor.create(config_for(collector, auto_instrument=source == "started"))
        auto.start()
        adapter = auto.get_adapter(FrameworkType.PYTORCH_LIGHTNING)
        callback = adapter.get_callback() if source == "adapter" else lightning_callback()
    assert ("HYPERPOD_OBSERVABILITY_AUTO_INSTRUMENT" in os.environ) == (source == "started")

    copy = pickle.loads(pickle.dumps(callback))
    trainer(copy, pl.callbacks.ModelCheckpoint(), accumulate_grad_batches=2).fit(Model(), loader(4))

    check_wire(collector)
    assert [span[0][1] for span in told(collector, "BATCH")] == [0, 0, 1, 1]
    (checkpoint,) = told(collector, "CHECKPOINT_START")
    assert checkpoint == saved(checkpoint[0][1])


def test_a_keras_callback_carries_the_configuration_through_pickle(collector):
    script = """
        import pickle, sys
        import keras, numpy
        from stepring.hyperpod import Config, EventProcessor, KerasAdapter, OTLPConfig

        config = Config(exporters=["otlp"], otlp_config=OTLPConfig(endpoint=sys.argv[1]))
        callback = KerasAdapter.create(EventProcessor.create(config)).get_callback()
        model = keras.Sequential([keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        rows = numpy.ones((3, 1))
        callbacks = [pickle.loads(pickle.dumps(callback))]
        model.fit(rows, rows, batch_size=1, verbose=0, callbacks=callbacks)
    """
    result = run_script(script, f"127.0.0.1:{collector.port}", env={"KERAS_BACKEND": "jax"})
    assert warnings_in(result.stderr) == []
    check_wire(collector)
    assert told(collector, "BATCH") == [[("BATCH_START", n), ("BATCH_END", n)] for n in range(3)]


@pytest.mark.parametrize("all_ranks", [False, True])
def test_a_spawned_child_keeps_to_its_parents_wire_format(collector, all_ranks):
    child = """
        import stepring

        with stepring.start() as recorder, recorder.span("DATA"):
            pass
    """
    manual = record_a_batch(config_for(collector, all_ranks=all_ranks))
    assert warnings_in(run_script(child).stderr) == []
    manual.close()
    wait_until(lambda: not helpers(Path.cwd()))

    check_wire(collector, processes=1 + all_ranks)
    assert len(told(collector, "DATA")) == all_ranks
    assert [event["event"] for event in own_events(RUN)].count("DATA_END") == 1
