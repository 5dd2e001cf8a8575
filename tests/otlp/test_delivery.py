"""Following and sending real journals, which are recorded here with no exporter of their own."""

import os
import shutil
import threading
import time
from pathlib import Path

import pytest

import stepring
from stepring import _core
from stepring.config._destinations import resolve_destinations
from stepring.otlp import _messages
from stepring.otlp._delivery import Delivery, ExportError, send_run
from support.collector import (
    Accept,
    Collector,
    Hang,
    Throttle,
    Unauthenticated,
    Unavailable,
)


@pytest.fixture
def http():
    with Collector() as collector:
        yield collector


class Reports(dict):
    """An `on_progress` that keeps each stream's latest (cursor, rejected, error)."""

    def __call__(self, stream, *report):
        self[stream] = report

    @property
    def rejected(self):
        return sum(rejected for _, rejected, _ in self.values())

    @property
    def errors(self):
        return " ".join(error for _, _, error in list(self.values())).strip()


@pytest.fixture
def deliver():
    """Starts a Delivery that follows every stream of a run; returns it and its reports."""
    started = []

    def deliver(run, collector, **environ):
        reports = Reports()
        started.append(Delivery(run, destinations(collector, **environ), reports))
        for stream in _core.list_streams(run):
            started[-1].follow(stream)
        return started[-1], reports

    yield deliver
    for delivery in started:
        delivery.stop()


def destinations(collector, **environ):
    return resolve_destinations(None, None, collector.environ | environ)


def start():
    return stepring.start(run="run", exporters=[], flusher="inline", on_full="wait")


def record(steps=3, streams=1, **attributes):
    for _ in range(streams):
        with start() as recorder:
            for step in range(steps):
                with recorder.span("BATCH", step, **attributes):
                    pass
    return str(recorder.path)


def items(collector):
    return len(collector.logs) + len(collector.spans)


def open_files():
    return len(os.listdir("/proc/self/fd"))


def test_a_stream_is_followed_while_it_is_written(collector, deliver):
    with start() as recorder:
        recorder.emit("FIRST")
        assert recorder.flush()
        delivery, reports = deliver(str(recorder.path), collector)
        collector.wait_for(delivery.caught_up)
        assert collector.logs[-1].name == "FIRST"
        ((cursor, _, _),) = reports.values()
        before = delivery.last_success
        recorder.emit("SECOND")  # nobody wakes the delivery for this one
        collector.wait_for(lambda: list(reports.values()) == [(cursor + 1, 0, "")])
        assert collector.logs[-1].name == "SECOND"
        assert delivery.last_success > before


def test_small_streams_share_requests(http):
    totals = send_run(record(streams=4), destinations(http), Reports())
    assert [request.signal for request in http.requests] == ["logs", "traces"]
    assert len(http.spans) == 12
    assert len(http.resources) == 4
    assert totals == (items(http), 0, "")


def test_a_new_delivery_resumes_where_the_last_one_stopped(http, deliver):
    with start() as recorder:
        run = str(recorder.path)
        with recorder.span("OUTER"):
            assert recorder.flush()
            first, _ = deliver(run, http)
            http.wait_for(first.caught_up)
            first.stop()
    second, reports = deliver(run, http)
    http.wait_for(second.caught_up)
    names = ["PROCESS_START", "OUTER_START", "OUTER_END", "PROCESS_END"]
    assert [log.name for log in http.logs] == names
    assert [span.name for span in http.spans] == ["OUTER"]

    sent = len(http.requests)
    third, skipped = deliver(run, http)
    assert skipped == reports
    assert third.caught_up()
    assert len(http.requests) == sent


def test_an_outage_only_delays_data(collector, deliver):
    run = record()
    collector.stop()
    delivery, reports = deliver(run, collector)
    collector.wait_for(lambda: f"to {collector.endpoint}" in reports.errors)
    assert [cursor for cursor, _, _ in reports.values()] == [0]
    assert not delivery.caught_up()
    collector.start()
    collector.wait_for(delivery.caught_up)
    assert len(collector.spans) == 3
    assert (reports.rejected, reports.errors) == (0, "")


def test_waking_does_not_cut_short_the_servers_wait(collector, deliver):
    collector.script(Throttle(1), signal="traces")
    delivery, _ = deliver(record(), collector)
    collector.wait_for(lambda: delivery.wake() or collector.spans)
    refused, accepted = (each.time for each in collector.requests if each.signal == "traces")
    assert accepted - refused >= 1


def test_waking_cuts_short_our_own_wait_but_does_not_hammer(http, deliver):
    http.script(*[Unavailable()] * 6, signal="traces")  # unwoken, these would take 15 s
    delivery, _ = deliver(record(), http)
    http.wait_for(lambda: delivery.wake() or http.spans, timeout=8)
    times = [request.time for request in http.requests if request.signal == "traces"]
    assert times[-1] - times[0] >= 1


def test_a_signal_that_is_not_served_spoils_no_other(protocol, deliver):
    with Collector(protocol, signals=["traces"]) as collector:
        delivery, reports = deliver(record(), collector)
        collector.wait_for(delivery.caught_up)
        assert len(collector.spans) == 3
    assert reports.rejected == 8
    assert "OTEL_LOGS_EXPORTER=none" in reports.errors


def test_a_signal_that_hangs_holds_up_neither_the_other_nor_stop(collector, deliver):
    collector.script(Hang(), signal="logs")
    delivery, reports = deliver(record(), collector)
    collector.wait_for(lambda: collector.spans and len(collector.requests) == 2)
    began = time.monotonic()
    delivery.stop()
    assert time.monotonic() - began < 1
    assert [cursor for cursor, _, _ in reports.values()] == [0]
    collector.wait_for(
        lambda: not {"stepring-logs", "stepring-traces"} & {t.name for t in threading.enumerate()},
        timeout=3,
    )


def test_partly_rejected_items_are_counted_once(http):
    http.script(Accept(10, "too old"), signal="logs")
    reports = Reports()
    totals = send_run(record(streams=2), destinations(http), reports)
    assert totals.rejected == reports.rejected == 10
    assert totals.delivered == items(http) - 10
    assert "too old" in totals.message


def test_refused_data_is_counted_and_can_be_sent_again(collector, deliver):
    run = record()
    collector.default = Unauthenticated()
    delivery, reports = deliver(run, collector)
    collector.wait_for(delivery.caught_up)
    assert "check the credentials" in reports.errors
    collector.default = Accept()
    assert send_run(run, destinations(collector), Reports()).delivered == 0
    totals = send_run(run, destinations(collector), Reports(), again=True)
    assert totals.delivered == reports.rejected == items(collector) == 11


def test_a_large_backlog_passes_a_default_grpc_limit(deliver):
    run = record(steps=12_000, **{f"key{number}": "x" * 100 for number in range(8)})
    with Collector("grpc") as collector:
        delivery, reports = deliver(run, collector, OTEL_EXPORTER_OTLP_COMPRESSION="gzip")
        collector.wait_for(delivery.caught_up)
        assert sum(request.size for request in collector.requests) > 20e6
        assert max(request.size for request in collector.requests) <= 2 << 20
        assert len({span.span_id for span in collector.spans}) == len(collector.spans) == 12_000
    assert reports.rejected == 0


def test_requests_from_the_encoder_are_split_for_a_strict_collector(protocol):
    run = record(steps=500)
    with Collector(protocol, max_bytes=8000) as collector:
        assert send_run(run, destinations(collector), Reports()).rejected == 0
        assert [span.attributes["stepring.step"] for span in collector.spans] == list(range(500))


def test_cursors_that_cannot_be_stored_neither_stop_nor_repeat_export(http, deliver):
    run = record()
    shutil.rmtree(Path(run, "export"), ignore_errors=True)
    Path(run, "export").write_text("in the way")
    delivery, _ = deliver(run, http)
    http.wait_for(delivery.caught_up)
    delivery.follow(*_core.list_streams(run))
    delivery.wake()
    http.wait_for(delivery.caught_up)
    assert len(http.spans) == 3


def test_an_unexpected_exception_is_reported_and_loses_nothing(http, deliver, monkeypatch):
    run = record()
    with monkeypatch.context() as patch:
        patch.setattr(_messages, "partial_success", lambda _: 1 / 0)
        delivery, reports = deliver(run, http, OTEL_LOGS_EXPORTER="none")
        http.wait_for(lambda: "ZeroDivisionError" in reports.errors)
    http.wait_for(lambda: delivery.wake() or not reports.errors)
    first, again = http.requests[0], http.requests[-1]
    assert first is not again
    assert first.message == again.message


def test_with_every_signal_off_there_is_nothing_to_wait_for(http, deliver):
    off = {"OTEL_LOGS_EXPORTER": "none", "OTEL_TRACES_EXPORTER": "none"}
    delivery, reports = deliver(record(), http, **off)
    assert delivery.caught_up()
    assert list(reports.values()) == [(2**63 - 1, 0, "")]


def test_send_run_keeps_few_files_open(http):
    run = record(steps=1, streams=50)
    counts = []
    before = open_files()
    send_run(run, destinations(http), lambda *_: counts.append(open_files()))
    assert len(http.spans) == 50
    assert max(counts) - before < 40


def test_send_run_stops_at_a_wrong_token_and_later_carries_on(collector):
    run = record()
    collector.script(Unauthenticated(), signal="logs")
    with pytest.raises(ExportError, match=r"check the credentials.*3 items were delivered"):
        send_run(run, destinations(collector), Reports())
    assert send_run(run, destinations(collector), Reports()) == (8, 0, "")
    assert items(collector) == 11


def test_send_run_gives_up_on_a_dead_collector(collector):
    collector.stop()
    with pytest.raises(ExportError, match=f"cannot send logs to {collector.endpoint}.*gave up"):
        send_run(record(), destinations(collector), Reports(), retry_for=0.1)


def test_send_run_needs_some_signal_to_be_served():
    run = record()
    with Collector(signals=["traces"]) as collector:
        totals = send_run(run, destinations(collector), Reports())
        assert (totals.delivered, "refused logs" in totals.message) == (3, True)
    with Collector(signals=[]) as collector, pytest.raises(ExportError, match="HTTP 404"):
        send_run(run, destinations(collector), Reports())


@pytest.mark.parametrize("name", ["", "missing"])
def test_send_run_says_when_a_path_is_not_a_run(http, tmp_path, name):
    with pytest.raises(ExportError, match=str(tmp_path)):
        send_run(str(tmp_path / name), destinations(http), Reports())
