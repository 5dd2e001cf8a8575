"""What the server makes of requests, with no sockets."""

import itertools
import json
import os
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from opentelemetry.proto.collector.logs.v1 import logs_service_pb2 as logs

import stepring
from stepring import _core
from stepring.serve import _limits
from stepring.serve._limits import RefusalError
from stepring.serve._store import Store
from support.jobs import T0, Script
from support.serving import hyperpod_request


def new_store(directory="served"):
    os.makedirs(directory, exist_ok=True)
    return Store(os.path.abspath(directory), 1 << 30)


def send(store, request):
    return logs.ExportLogsServiceResponse.FromString(store.export("logs", request)).partial_success


def report(path):
    return stepring.open_run(path).report()


def requests_of(path):
    for stream in _core.list_streams(path):
        feed = _core.OtlpFeed(path, stream, "logs", 0)
        yield from (request for request, _, _ in iter(feed.next, None))


def one_by_one(request):
    for resource in logs.ExportLogsServiceRequest.FromString(request).resource_logs:
        for record in resource.scope_logs[0].log_records:
            single = {"resource": resource.resource, "scope_logs": [{"log_records": [record]}]}
            yield logs.ExportLogsServiceRequest(resource_logs=[single]).SerializeToString()


def stored_events(path):
    (stream,) = _core.list_streams(path)
    lines = b"".join(iter(_core.LineFeed(path, stream).next, None))
    return [json.loads(line) for line in lines.splitlines()]


def batch(step, start, end):
    attributes = {"global_step": step, "span_id": f"{step + 1:016x}"}
    return (start, "BATCH_START", attributes), (end, "BATCH_END", attributes)


def random_life(rng, script, start, first_step):
    ticks = itertools.accumulate(iter(rng.random, None), initial=start)
    script.emit(next(ticks), "TRAINING_START", thread=1)
    for step in range(first_step, first_step + rng.randrange(8)):
        script.span("DATA", next(ticks), next(ticks), step, 1)
        script.emit(next(ticks), "BATCH_START", step, 1, global_step=step // 2, loss=rng.random())
        if rng.random() < 0.2:
            script.emit(next(ticks), "FORWARD_START", thread=1)  # never ended
        script.emit(next(ticks), "BATCH_END", None, 1, rng.choice(["ok"] * 5 + ["failed"]))
        match rng.randrange(9):
            case 0:
                script.emit(next(ticks), "CHECKPOINT_START", step, 1)
                script.emit(next(ticks), "CHECKPOINT_SYNC_END", thread=1)
                script.emit(next(ticks), "CHECKPOINT_ASYNC_END", step, 2)
            case 1:
                script.emit(next(ticks), "VALIDATION_START", thread=1)
                script.span("BATCH", next(ticks), next(ticks), thread=1)
                script.emit(next(ticks), "VALIDATION_END", thread=1)
            case 2:
                script.emit(next(ticks), "UPLOAD_END", thread=3 << 32 | 2)
            case 3:
                script.appender.skip_to(script.appender.cursor + rng.randrange(1, 9))
            case 4:
                script.appender.commit()
                script.appender.describe(losses={"dropped": step + 1, "bad_steps": 2})
    match rng.randrange(4):
        case 0:
            script.emit(next(ticks), "PROCESS_LOST")
        case 1:
            script.emit(next(ticks), "EXCEPTION_DETECTED", thread=1, **{"exception.type": "E"})
            script.end(next(ticks), "failed")
        case 2:
            script.end(next(ticks), "stopped")
        case 3:
            script.emit(next(ticks), "LAST_WORD")


@pytest.mark.parametrize("seed", range(20))
def test_a_random_job_gives_the_same_report_through_resends_and_restarts(seed):
    rng = random.Random(seed)
    given, ranks = rng.random() < 0.8, rng.randint(1, 2)
    for life, rank in itertools.product(range(rng.randint(1, 3)), range(ranks)):
        about = {"stepring.run": "job", "host.name": f"node{rank}"}
        with Script("job", 100 * life + rank / 10, rank, given, **about) as script:
            random_life(rng, script, 100 * life + 1, life * 3)

    records = [single for request in requests_of("job") for single in one_by_one(request)]
    store, sent = new_store(), 0
    while sent < len(records):
        again, more = rng.randrange(10), rng.randint(1, 40)
        request = b"".join(records[max(sent - again, 0) : sent + more])
        assert send(store, request).rejected_log_records == 0
        sent += more
        store = new_store() if rng.random() < 0.3 else store

    assert report("served/job") == report("job")


def test_a_stream_that_is_also_written_straight_into_the_directory_is_left_alone():
    with Script("served/job", 0, **{"stepring.run": "job"}) as script:
        script.batches(0, 1, 2)
    shutil.copytree("served/job", "behind/job")
    with script:
        script.batches(1, 2, 3)
    store = new_store("behind")
    assert [send(store, each).rejected_log_records for each in requests_of("served/job")] == [0]
    assert report("behind/job")["events"]["recorded"] == 3


def test_our_own_hyperpod_wire_loses_its_made_up_ends_and_keeps_its_lost_steps():
    for start, first_step in (0, 0), (10, 1):
        with Script("job", start, **{"stepring.run": "job", ".hyperpod.ranks": "all"}) as script:
            script.batches(first_step, start + 1, start + 2, start + 3)
            script.emit(start + 4, "CHECKPOINT_START", 1)
            script.emit(start + 5, "CHECKPOINT_SYNC_END")
            script.emit(start + 6, "PROCESS_LOST")
    request = b"".join(requests_of("job"))
    assert request.count(b"stepring.synthetic") == 2
    send(new_store(), request)
    assert report("served/job") == report("job")
    assert report("job")["faults"][0]["lost_steps"] == 1


def test_unnumbered_records_are_ordered_and_stored_once_across_a_restart():
    first, second, instant = batch(0, 1, 2), batch(1, 3, 4), batch(2, 5, 5)
    late = (2.5, "LATE", {})
    send(new_store(), hyperpod_request(*reversed(first + second + instant), *first))
    resend = hyperpod_request(*second, *instant, late, (5, "SAME_TIME", {}))
    assert send(new_store(), resend).rejected_log_records == 0
    assert [each["event"] for each in stored_events("served/job")] == [
        *["BATCH_START", "BATCH_END"] * 3,
        "LATE",
        "SAME_TIME",
    ]


def test_a_record_too_old_to_check_is_rejected_rather_than_doubled(monkeypatch):
    monkeypatch.setattr(_limits, "REMEMBERED_RECORDS", 2)
    request = hyperpod_request(*batch(0, 1, 2), *batch(1, 3, 4))
    send(new_store(), request)
    assert send(new_store(), request).rejected_log_records == 2
    shutil.rmtree("served/job/received")  # as if the server had died before it wrote this
    assert send(new_store(), request).rejected_log_records == 4
    assert len(stored_events("served/job")) == 4


def test_many_threads_that_send_the_same_records_store_them_once(monkeypatch):
    monkeypatch.setattr(_limits, "MAX_KNOWN_STREAMS", 1)
    store = new_store()
    requests = [
        hyperpod_request(*batch(step, step, step + 0.5), job=job)
        for step, job, _ in itertools.product(range(5), "ab", range(4))
    ]
    with ThreadPoolExecutor(8) as pool:
        assert not any(pool.map(lambda request: store.export("logs", request), requests))
    assert [len(stored_events(f"served/{job}")) for job in "ab"] == [10, 10]
    assert len(store._streams._idle) == 1


def test_what_is_no_event_is_rejected_and_what_is_flawed_is_counted():
    good = hyperpod_request(
        (1, "BATCH_START", {"global_step": "7", "blob": b"\xff"}),
        (2, "NOTE", {"global_step": -1, "stepring.status": b"?"}),
        resource={".shm_dir": "/elsewhere"},
    )
    bad = hyperpod_request((1, "", {}), (-T0 / 1e9, "NO_TIME", {}), (5e9, "FAR_OFF", {}))
    bad += hyperpod_request((1, "NO_JOB", {}), job="")
    bad += hyperpod_request((1, "BIG", {}), job="big", resource={"text": "x" * 25_000})
    answer = send(new_store(), good + bad)
    assert answer.rejected_log_records == 5
    assert all(words in answer.error_message for words in ("body", "job_name", "24 KiB"))
    assert os.listdir("served") == ["job"]
    assert stored_events("served/job")[0]["step"] == 7
    counts = report("served/job")["events"]
    assert (counts["recorded"], counts["bad_steps"], counts["bad_attributes"]) == (2, 1, 1)
    assert not any(b"/elsewhere" in path.read_bytes() for path in Path().rglob("*.seg"))


def test_a_run_name_never_leaves_the_directory(tmp_path):
    names = ["..", ".", "../out", str(tmp_path / "out"), "a/b", "a\0b", "é" * 999, ".serve.lock"]
    request = b"".join(hyperpod_request((1, "X", {}), job=name, life="../..") for name in names)
    assert send(new_store("deep/served"), request).rejected_log_records == 0
    assert (os.listdir(), os.listdir("deep")) == (["deep"], ["served"])
    assert sorted(report(run)["run"] for run in Path("deep/served").iterdir()) == sorted(names)


def test_past_the_limits_a_sender_waits_unless_others_share_its_request(monkeypatch):
    monkeypatch.setattr(_limits, "MAX_RUNS", 1)
    monkeypatch.setattr(_limits, "MAX_RUN_STREAMS", 1)
    store, event = new_store(), (1, "X", {})
    known, other_run = hyperpod_request(event), hyperpod_request(event, job="other")
    send(store, known)
    for request, words in (other_run, "1 runs"), (hyperpod_request(event, life="b"), "processes"):
        with pytest.raises(RefusalError, match=words) as refusal:
            send(store, request)
        assert refusal.value.http_status == 429
        assert send(store, known + request).rejected_log_records == 1
    shutil.rmtree("served/job")
    assert send(store, other_run).rejected_log_records == 0


def test_a_request_with_too_many_records_or_processes_stores_nothing():
    empty = {"scope_logs": [{"log_records": [{}] * 100_001}]}
    lives = (hyperpod_request((1, "X", {}), life=str(life)) for life in range(1025))
    many = logs.ExportLogsServiceRequest(resource_logs=[empty]).SerializeToString()
    for request in many, b"".join(lives):
        with pytest.raises(RefusalError, match="too large"):
            send(new_store(), request)
    assert os.listdir("served") == []


def test_what_cannot_be_stored_is_to_be_sent_again():
    store, request = new_store(), hyperpod_request(*batch(0, 1, 2))
    Path("served/job").touch()
    with pytest.raises(RefusalError, match="cannot store") as refusal:
        send(store, request)
    assert refusal.value.http_status == 503
    os.remove("served/job")
    send(store, request)
    assert len(stored_events("served/job")) == 2


def test_overlapping_requests_of_many_ranks_store_each_record_once(monkeypatch):
    monkeypatch.setattr("stepring.serve._store._SYNCED_TOGETHER", 3)
    for rank in range(8):
        with Script("job", 0, rank, **{"stepring.run": "job"}) as script:
            script.batches(0, 1, 2, 3)
            script.end(4)
    store, pieces, rng = new_store(), list(requests_of("job")), random.Random(0)
    requests = [b"".join(rng.sample(pieces, 7)) for _ in range(16)]
    with ThreadPoolExecutor(8) as pool:
        assert not any(pool.map(lambda request: store.export("logs", request), requests))
    assert report("served/job") == report("job")


def test_a_run_that_is_deleted_while_it_is_received_begins_again():
    store = new_store()
    send(store, hyperpod_request((1, "BEFORE", {})))
    shutil.rmtree("served/job")
    send(store, hyperpod_request((2, "AFTER", {})))
    assert [each["event"] for each in stored_events("served/job")] == ["AFTER"]


def numbered_requests(ranks, steps):
    """For each step, a request of all ranks."""
    scripts = [Script("source", 0, rank, **{"stepring.run": "job"}) for rank in range(ranks)]
    feeds = [_core.OtlpFeed("source", script.stream, "logs", 0) for script in scripts]
    for step in range(steps):
        for script in scripts:
            with script:
                script.batches(step, step, step + 1)
        yield b"".join(feed.next()[0] for feed in feeds)


def test_more_processes_than_open_files_are_stored_without_being_read_again(monkeypatch):
    monkeypatch.setattr(_limits, "MAX_OPEN_STREAMS", 4)
    store = new_store()
    for request in numbered_requests(12, 3):
        for _ in range(2):  # a resend stores nothing
            assert not store.export("logs", request)
        files = [os.path.realpath(each) for each in Path("/proc/self/fd").iterdir()]
        assert sum(each.startswith(os.path.realpath("served")) for each in files) <= 4
    assert len(list(Path("served").rglob("*.seg"))) == 12
    assert report("served/job") == report("source")


def test_a_known_sender_whose_run_was_deleted_is_described_again():
    store, requests = new_store(), numbered_requests(1, 2)
    store.export("logs", next(requests))
    shutil.rmtree("served/job")
    store.export("logs", next(requests))
    (stream,) = _core.list_streams("served/job")
    summary = _core.Summary("served/job", stream)
    summary.update()
    assert summary.snapshot()["about"]["stepring.run"] == "job"
    counts = report("served/job")["events"]
    assert (counts["recorded"], counts["missing"]) == (2, 3)


def test_the_limit_on_processes_is_exact_though_they_are_seldom_counted(monkeypatch):
    monkeypatch.setattr(_limits, "MAX_RUN_STREAMS", 11)
    monkeypatch.setattr("stepring.serve._streams._RECOUNT_EVERY", 4)
    lives = b"".join(hyperpod_request((1, "X", {}), life=str(life)) for life in range(14))
    assert send(new_store(), lives).rejected_log_records == 3
