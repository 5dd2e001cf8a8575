"""A real `stepring serve`, with real senders."""

import gzip
import os
import signal
import ssl
from pathlib import Path
from urllib.parse import urlsplit

import grpc
import pytest
import trustme
from google.rpc import error_details_pb2, status_pb2
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.grpc import log_exporter as grpc_exporter
from opentelemetry.exporter.otlp.proto.http import Compression
from opentelemetry.exporter.otlp.proto.http import log_exporter as http_exporter
from opentelemetry.sdk.logs import LoggerProvider
from opentelemetry.sdk.logs.export import BatchLogRecordProcessor

import stepring
from stepring.serve import _limits
from stepring.serve._access import Access, read_access
from stepring.serve._server import serving
from support.jobs import T0, Script
from support.processes import run_script, run_stepring, wait_until
from support.serving import PORTS, fetch, hyperpod_request, scrape, serve_process

LOGS = "/opentelemetry.proto.collector.logs.v1.LogsService/Export"
REQUEST = hyperpod_request((1, "X", {}))

JOB = """
    import os, signal, sys
    import stepring

    first, last = map(int, sys.argv[1:])
    with stepring.start(run="job", dir="source") as recorder:
        recorder.emit("NOTE", tensor=object())
        for step in recorder.iterate(range(first, last)):
            with recorder.span("BATCH", step=step):
                if step == 7 and first == 0:
                    os.kill(os.getpid(), signal.SIGKILL)
                recorder.emit("FORWARD_START")
            if step % 5 == 4:
                with recorder.checkpoint(step):
                    pass
"""


def report(path):
    return stepring.open_run(path).report()


def call(url, body, credentials=None, method=LOGS, **options):
    """The gRPC code of the reply, and its trailers."""
    address = urlsplit(url).netloc
    if credentials is None:
        channel = grpc.insecure_channel(address)
    else:
        channel = grpc.secure_channel(address, credentials)
    with channel:
        reply = channel.unary_unary(method).future(body, timeout=60, **options)
        return reply.code().name, dict(reply.trailing_metadata())


@pytest.mark.parametrize("protocol", ["grpc", "http/protobuf"])
def test_a_job_that_is_killed_and_resumed_gives_the_same_report(protocol):
    with serve_process() as server:
        url = server.grpc if protocol == "grpc" else server.http
        env = {"STEPRING_ENDPOINT": url, "STEPRING_PROTOCOL": protocol}
        env["STEPRING_SAMPLE_INTERVAL"] = "0"  # the last could come after the server is killed
        run_script(JOB, 0, 10, env=env, code=-signal.SIGKILL)
        wait_until(lambda: os.path.isdir("served/job/journal"))
        wait_until(lambda: report("served/job")["state"] == "failed")
        run_script(JOB, 5, 10, env=env)
        wait_until(lambda: report("served/job")["state"] == "finished")
        assert scrape(server.http, "job")["training_lost_step_count"] == 2
    expected = report("source/job")
    assert (expected["attempts"], expected["events"]["bad_attributes"]) == (2, 2)
    assert report("served/job") == expected

    with serve_process() as server:  # the first was killed
        url = server.grpc if protocol == "grpc" else server.http
        run_stepring("export", "source/job", "--otlp", url, "--protocol", protocol, "--again")
        server.process.terminate()
        assert server.process.wait() == 0
    assert report("served/job") == expected


def send_with_the_sdk(exporter, job, ids_in_attributes):
    provider = LoggerProvider(shutdown_on_exit=False)
    provider.add_log_record_processor(BatchLogRecordProcessor(exporter))
    logger = provider.get_logger("trainer")

    def emit(life, at, name, step, span):
        attributes, context = {"job_name": job, "global_step": step}, None
        if ids_in_attributes:
            attributes |= {"trace_id": f"{life:032x}", "span_id": f"{span:016x}"}
        else:
            ids = trace.SpanContext(life, span, is_remote=False)
            context = trace.set_span_in_context(trace.NonRecordingSpan(ids))
        logger.emit(timestamp=T0 + at * 10**9, body=name, attributes=attributes, context=context)

    emit(1, 0, "TRAINING_START", 0, 100)
    for step, at in enumerate((1, 3, 9, 11)):
        emit(1, at, "BATCH_START", step, step + 1)
        emit(1, at + 2, "BATCH_END", step, step + 1)
    for at, name in (5, "START"), (9, "SYNC_END"), (10, "ASYNC_END"):  # out of order
        emit(1, at, f"CHECKPOINT_{name}", 1, 101)
    emit(1, 14, "EXCEPTION_DETECTED", 3, 102)
    emit(2, 30, "TRAINING_START", 2, 100)
    for step, at in enumerate((35, 37, 39), 2):
        emit(2, at, "BATCH_START", step, step)
        emit(2, at + 2, "BATCH_END", step, step)
    emit(2, 41, "TRAINING_END", 4, 100)
    provider.shutdown()


def test_the_official_sdk_and_a_run_written_in_place_give_the_right_metrics():
    expected = {
        "batch_count": 7,
        "batch_time_ms": 14_000,
        "checkpoint_count": 1,
        "checkpoint_sync_time_ms": 4000,
        "checkpoint_async_time_ms": 1000,
        "fault_count": 1,
        "lost_step_count": 2,
        "auto_restart_downtime_ms": 16_000,
        "system_restart_time_ms": 5000,
        "reprocessing_time_ms": 4000,
        "time_ms": 10_000,
    }
    with serve_process() as server:
        send_with_the_sdk(grpc_exporter.OTLPLogExporter(server.grpc), "a", True)
        url = f"{server.http}/v1/logs"
        send_with_the_sdk(
            http_exporter.OTLPLogExporter(url, compression=Compression.Gzip), "b", False
        )
        for job in "ab":
            series = scrape(server.http, job)
            assert {name: series[f"training_{name}"] for name in expected} == expected

        with Script("served/direct", 0) as script:
            script.batches(0, 1, 2, 3)
        assert scrape(server.http, "direct")["training_batch_count"] == 2


def test_with_a_token_and_tls_nothing_gets_in_or_out_without_them():
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    certificate.cert_chain_pems[0].write_to_path("cert.pem")
    certificate.private_key_pem.write_to_path("key.pem")
    context = ssl.create_default_context()
    authority.configure_trust(context)
    credentials = grpc.ssl_channel_credentials(authority.cert_pem.bytes())
    tls = ("--tls-cert", "cert.pem", "--tls-key", "key.pem")

    with serve_process(*tls, env={"STEPRING_SERVE_TOKEN": "sesame"}) as server:

        def attempt(token):
            return (
                fetch(f"{server.http}/v1/logs", REQUEST, context, Authorization=token)[0],
                fetch(f"{server.http}/metrics", None, context, Authorization=token)[0],
                call(server.grpc, REQUEST, credentials, metadata=[("authorization", token)])[0],
            )

        for wrong in "", "Bearer sesam", "Basic sesame":
            assert attempt(wrong) == (401, 401, "UNAUTHENTICATED")
        assert call(server.grpc, REQUEST, credentials)[0] == "UNAUTHENTICATED"
        assert call(server.grpc, REQUEST)[0] == "UNAVAILABLE"
        assert os.listdir("served") == [".serve.lock"]
        assert attempt("Bearer sesame") == (200, 200, "OK")

        second = run_stepring("serve", "--dir", "served", *PORTS, code=1)
        assert "has a server already" in second.stderr


def test_a_bad_token_or_certificate_stops_the_start():
    path = Path("file")
    path.write_text("sesame\n")
    assert read_access("other", path, None, None).token == "sesame"
    for arguments, words in [
        (("", None, None, None), "STEPRING_SERVE_TOKEN must hold"),
        ((None, None, path, None), "both"),
        ((None, None, path, path), "as PEM"),
    ]:
        with pytest.raises(ValueError, match=words):
            read_access(*arguments)


def test_each_protocol_refuses_in_its_own_way(monkeypatch):
    monkeypatch.setattr(_limits, "MAX_RUNS", 1)
    huge, other_run = bytes((4 << 20) + 1), hyperpod_request((1, "X", {}), job="other")
    zipped = {"Content_Encoding": "gzip"}
    with serving("served", "127.0.0.1", 0, 0, Access(), 1 << 30) as urls:
        for path, body, headers, status in [
            ("logs", gzip.compress(REQUEST) * 2, zipped, 200),
            ("logs", iter([REQUEST[:9], REQUEST[9:]]), {}, 200),
            ("traces", b"", {}, 200),
            ("metrics", b"", {}, 200),
            ("logs", b"\xff", {}, 400),
            ("traces", b"\xff", {}, 400),
            ("logs", gzip.compress(REQUEST)[:-1], zipped, 400),
            ("profiles", b"", {}, 404),
            ("logs", huge, {}, 413),
            ("logs", iter([huge[1:], b"x"]), {}, 413),
            ("logs", gzip.compress(huge * 4), zipped, 413),
            ("logs", b"{}", {"Content_Type": "application/json"}, 415),
            ("logs", other_run, {}, 429),
        ]:
            got, reply_headers, reply = fetch(f"{urls.http}/v1/{path}", body, **headers)
            assert (got, "Retry-After" in reply_headers) == (status, status == 429)
            assert bool(status_pb2.Status.FromString(reply).message) == (status != 200)

        assert call(urls.grpc, b"\xff")[0] == "INVALID_ARGUMENT"
        assert call(urls.grpc, b"", method="/other/Export")[0] == "UNIMPLEMENTED"
        for compression in grpc.Compression.NoCompression, grpc.Compression.Gzip:
            assert call(urls.grpc, huge, compression=compression) == ("RESOURCE_EXHAUSTED", {})
        code, trailers = call(urls.grpc, other_run)
        retry = error_details_pb2.RetryInfo()
        status_pb2.Status.FromString(trailers["grpc-status-details-bin"]).details[0].Unpack(retry)
        assert (code, retry.retry_delay.seconds) == ("RESOURCE_EXHAUSTED", 5)

        grpc_port, http_port = (urlsplit(url).port for url in urls)
        for ports, option in ((grpc_port, 0), "--grpc-port"), ((0, http_port), "--http-port"):
            with pytest.raises(OSError, match=option):
                serving("second", "127.0.0.1", *ports, Access(), 1 << 30).__enter__()
    assert report("served/job")["events"]["recorded"] == 1
