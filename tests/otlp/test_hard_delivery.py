"""Export from real processes when the collector, the ring or the trainer makes it hard."""

import contextlib
import os
import shlex
import shutil
import threading
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest

import stepring
from stepring.recording import _connection
from support.collector import PROTOCOLS, Accept, Collector, Fail, Hang, Unavailable
from support.processes import (
    helpers,
    run_script,
    run_stepring,
    suspend,
    wait_until,
    warnings_in,
)

RUN = "stepring-runs/job"
LONG = [pytest.mark.stress, pytest.mark.timeout(1200)]


def names(items):
    return Counter(item.name for item in items)


@pytest.mark.parametrize("flusher", ["process", "inline"])
def test_a_spawned_worker_exports_with_the_options_of_its_parents_code(flusher):
    script = """
        import multiprocessing, sys, stepring

        def work():
            stepring.start().emit("FROM_WORKER")

        if __name__ == "__main__":
            with stepring.start(endpoint=sys.argv[1], protocol="grpc", flusher=sys.argv[2]):
                worker = multiprocessing.get_context("spawn").Process(target=work)
                worker.start()
                worker.join()
    """
    with Collector("grpc") as collector:
        collector.script(Unavailable(), Unavailable(), signal="logs")
        assert run_script(script, collector.endpoint, flusher).stderr == ""
        collector.wait_for(lambda: names(collector.logs)["PROCESS_END"] == 2)
        assert names(collector.logs)["FROM_WORKER"] == 1


@pytest.mark.parametrize(("protocol", "trouble"), [("grpc", "down"), ("http/protobuf", "silent")])
def test_without_a_collector_the_exit_is_prompt_and_its_advice_works(protocol, trouble, tmp_path):
    script = """
        import time, stepring

        recorder = stepring.start(dir="my runs", shutdown_timeout=0.5)
        for _ in range(10):
            with recorder.span("BATCH"):
                pass
        assert not recorder.flush(0.2)
        print(time.monotonic())
        raise SystemExit(3)
    """
    with Collector(protocol) as collector:
        collector.default = Hang()
        if trouble == "down":
            collector.stop()
        result = run_script(script, env=collector.environ, code=3)
        assert time.monotonic() - float(result.stdout) < 0.5 + 1
        (warning,) = result.stderr.splitlines()
        assert warning.startswith("stepring: 23 events were unsent")  # with the exit's exception

        wait_until(lambda: not helpers(tmp_path))
        collector.default = Accept()
        if trouble == "down":
            collector.start()
        program, *arguments = shlex.split(warning.partition("sends them: ")[2])
        assert program == "stepring"
        run_stepring(*arguments)
        assert (len(collector.logs), len(collector.spans)) == (23, 10)


def test_a_deleted_directory_does_not_hide_what_is_unsent(capfd):
    with Collector() as collector:
        collector.default = Unavailable()
        with stepring.start(endpoint=collector.endpoint, shutdown_timeout=0.5) as recorder:
            collector.wait_for(lambda: collector.requests)
            shutil.rmtree(recorder.path)
    warnings = warnings_in(capfd.readouterr().err)
    assert sum("stepring export" in warning for warning in warnings) == 1


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_every_event_of_an_overfilled_ring_is_delivered_dropped_or_rejected(protocol, tmp_path):
    with Collector(protocol) as collector:
        options = {"endpoint": collector.endpoint, "protocol": protocol, "shutdown_timeout": 60}
        with contextlib.suppress(MemoryError), stepring.start(ring_mb=1, **options) as recorder:
            assert recorder.flush(60)
            collector.script(Accept(rejected=10), signal="logs")
            (helper,) = helpers(tmp_path)
            suspend(helper)
            try:
                with recorder.span("BATCH"):
                    for _ in range(20_000):
                        recorder.emit("EVENT", text="x" * 100)
                    raise MemoryError("no room")
            finally:
                helper.resume()
        arrived = names(collector.logs)
    wait_until(lambda: not helpers(tmp_path))
    report = stepring.open_run(recorder.path).report()
    counts, stats = report["events"], recorder.stats()
    assert (counts["dropped"], counts["rejected"]) == (stats["dropped"], stats["rejected"])
    assert counts["dropped"] > 0
    assert counts["rejected"] == 10
    delivered = arrived.total() - 10  # the collector keeps even those that it says it rejected
    assert delivered + counts["dropped"] + counts["rejected"] == 20_000 + 5
    assert arrived["EXCEPTION_DETECTED"] == 1
    (fault,) = report["faults"]
    assert (fault["kind"], fault["open_spans"]) == ("exception", ["BATCH"])


def test_events_folded_during_an_outage_count_as_rejected(tmp_path):
    with Collector() as collector:
        collector.default = Unavailable()
        options = {"max_journal_mb": 1, "on_full": "wait", "shutdown_timeout": 60}
        with stepring.start(endpoint=collector.endpoint, **options) as recorder:
            collector.wait_for(lambda: any(r.signal == "logs" for r in collector.requests))
            for _ in range(4000):
                recorder.emit("EVENT", text=os.urandom(1000).hex())
            wait_until(lambda: (s := recorder._status())["journalled"] == s["recorded"])
            collector.default = Accept()
        delivered = len(collector.logs)
    wait_until(lambda: not helpers(tmp_path))
    report = stepring.open_run(recorder.path).report()
    counts = report["events"]
    assert 0 < counts["rejected"] <= report["folded"]["events"]
    assert counts["rejected"] == recorder.stats()["rejected"] == 4002 - delivered


@pytest.mark.parametrize("text", ["", "[]", '{"version": 1, "rejected": "9"}', "[" * 4000])
def test_a_damaged_cursor_does_not_spoil_the_report(text):
    with stepring.start() as recorder:
        pass
    (stream,) = Path(recorder.path, "journal").iterdir()
    cursors = Path(recorder.path, "export", "0" * 16)
    cursors.mkdir(parents=True)
    (cursors / f"{stream.name}.logs.json").write_text(text)
    (cursors / f"{stream.name}.traces.json").write_text('{"version": 1, "rejected": 2}')
    assert stepring.open_run(recorder.path).report()["events"]["rejected"] == 2


def test_flush_ends_either_way_while_another_thread_keeps_emitting(monkeypatch):
    monkeypatch.setattr(_connection, "_LEAST_PATIENCE_S", 0.3)
    done = threading.Event()

    def emit():
        deadline = time.monotonic() + 30
        while not done.wait(0.001) and time.monotonic() < deadline:
            recorder.emit("EVENT")

    with (
        Collector() as collector,
        stepring.start(endpoint=collector.endpoint, shutdown_timeout=0.3) as recorder,
    ):
        thread = threading.Thread(target=emit)
        thread.start()
        try:
            assert recorder.flush(20)
            collector.default = Hang()
            recorder.emit("STUCK")
            assert not recorder.flush()
            assert thread.is_alive()
        finally:
            done.set()
            thread.join()


@pytest.mark.parametrize("loaders", [5, pytest.param(200, marks=LONG)])
def test_forking_loaders_are_untouched_by_export_over_grpc(loaders):
    script = """
        import sys, stepring
        from torch.utils.data import DataLoader

        class Numbers:
            def __len__(self):
                return 2

            def __getitem__(self, index):
                with recorder.span("DECODE"):
                    return index

        with stepring.start(run="job", shutdown_timeout=20) as recorder:
            for _ in range(int(sys.argv[1])):
                loader = DataLoader(Numbers(), num_workers=1, multiprocessing_context="fork")
                for _ in recorder.iterate(loader):
                    with recorder.span("BATCH"):
                        pass
        assert "grpc" not in sys.modules
    """
    with Collector("grpc") as collector:
        assert run_script(script, loaders, env=collector.environ).stderr == ""
        collector.wait_for(lambda: names(collector.spans)["DECODE"] == 2 * loaders)
        assert names(collector.spans)["BATCH"] == 2 * loaders
    report = stepring.open_run(RUN).report()
    assert (report["state"], report["attempts"], report["faults"]) == ("finished", 1, [])


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_header_values_reach_the_collector_and_nothing_else(protocol, tmp_path, monkeypatch, capfd):
    headers = "A=hunter2 a,b=hunter2%20b,hunter2-malformed,C=hunter2=="
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", headers)
    with Collector(protocol) as collector:
        collector.default = Fail(message="who are hunter2 a, hunter2 b and hunter2==?")
        endpoint = collector.endpoint.replace("//", "//me:hunter2@")
        with stepring.start(endpoint=endpoint, protocol=protocol, shutdown_timeout=20) as recorder:
            (helper,) = helpers(tmp_path)
            listed = " ".join(helper.cmdline() + psutil.Process().cmdline())
    sent = collector.requests[0].headers
    assert (sent["a"], sent["b"], sent["c"]) == ("hunter2 a", "hunter2 b", "hunter2==")
    wait_until(lambda: not helpers(tmp_path))
    errors = capfd.readouterr().err
    assert "who are ***" in errors
    stored = b"".join(p.read_bytes() for p in Path(recorder.path).rglob("*") if p.is_file())
    assert "hunter2" not in listed + errors + stored.decode("latin-1")


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_lone_surrogates_anywhere_spoil_no_request(protocol):
    script = r"""
        import stepring

        with stepring.start(dir="runs\udcff", shutdown_timeout=20) as recorder:
            recorder.emit("x" + "é" * 200, text="x" + "é" * 9000)
            with recorder.span("A\ud800", **{"key\udfff": "value\ud800"}):
                raise ValueError("message\udc80")
    """
    environ = {"OTEL_RESOURCE_ATTRIBUTES": "team=a\udcff", "OTEL_SERVICE_NAME": "b\udcff"}
    with Collector(protocol) as collector:
        run_script(script, env=collector.environ | environ, code=1)
        assert (len(collector.logs), len(collector.spans)) == (6, 1)


@pytest.mark.parametrize("exits", [2, pytest.param(100, marks=LONG)])
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_an_exit_in_mid_export_keeps_its_code(protocol, exits):
    script = """
        import sys, time, stepring

        recorder = stepring.start(flusher="inline", shutdown_timeout=0)
        assert recorder.flush(60)
        for _ in range(10_000):
            with recorder.span("BATCH"):
                pass
        recorder.flush(int(sys.argv[1]) % 20 / 1000)
        sys.exit(7)
    """
    with Collector(protocol) as collector:
        for number in range(exits):
            errors = run_script(script, number * 7, env=collector.environ, code=7).stderr
            assert errors.splitlines() == warnings_in(errors)
            collector.requests.clear()
    stepring.open_run().report()  # saves what the last exit left in shared memory
