"""The protocol's rules, on both transports, with requests made by the official classes."""

import email.utils
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from stepring.config._destinations import resolve_destinations
from stepring.otlp._sender import open_senders
from stepring.otlp._transport import Verdict
from support.collector import (
    Accept,
    Certificates,
    Collector,
    Disconnect,
    Fail,
    Hang,
    Throttle,
    Unauthenticated,
    Unavailable,
)
from support.processes import run_script
from support.proxy import tunnelling_proxy


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    return Certificates(tmp_path_factory.mktemp("tls"))


@pytest.fixture
def connect():
    """Opens senders for an environment, with more OTEL_EXPORTER_OTLP_* variables as keywords."""
    opened = []

    def connect(environ, **variables):
        environ = environ | {f"OTEL_EXPORTER_OTLP_{key}": variables[key] for key in variables}
        senders = open_senders(resolve_destinations(None, None, environ))
        opened.extend(senders)
        return senders

    yield connect
    for sender in opened:
        sender.close()


class GaveUp(Exception):
    """Carries the first failure."""


def give_up(failure):
    raise GaveUp(failure)


def logs_request(names, resource="r", padding=0):
    request = ExportLogsServiceRequest()
    group = request.resource_logs.add()
    group.resource.attributes.add(key="id").value.string_value = resource
    scope = group.scope_logs.add()
    for name in names:
        scope.log_records.add(event_name=name).body.string_value = "x" * padding
    return request.SerializeToString()


def send(senders, pause=give_up):
    return senders[0].send(logs_request("abc"), 3, pause)


def first_failure(senders):
    with pytest.raises(GaveUp) as raised:
        send(senders)
    return raised.value.args[0]


def test_requests_carry_the_headers_on_one_connection(collector, connect):
    senders = connect(collector.environ, HEADERS="X-Key=a%20b==,bad,Authorization=Bearer c")
    assert [send(senders), send(senders)] == [(0, "", None)] * 2
    first, second = collector.requests
    assert [log.name for log in first.items] == ["a", "b", "c"]
    assert (first.headers["x-key"], first.headers["authorization"]) == ("a b==", "Bearer c")
    assert first.headers["user-agent"].startswith("stepring/")
    assert first.peer == second.peer


def test_signals_share_a_grpc_channel(connect):
    with Collector("grpc") as collector:
        for sender in connect(collector.environ):
            sender.send(b"", 1, give_up)
        assert [request.signal for request in collector.requests] == ["logs", "traces", "metrics"]
        assert len({request.peer for request in collector.requests}) == 1


@pytest.mark.parametrize(
    ("compression", "accept_gzip", "rejected"),
    [("gzip", True, 0), ("gzip", False, 1), ("none", False, 0)],
)
def test_gzip_is_used_when_asked_for(protocol, connect, compression, accept_gzip, rejected):
    with Collector(protocol, accept_gzip=accept_gzip) as collector:
        sender = connect(collector.environ, COMPRESSION=compression)[0]
        assert sender.send(logs_request("a", padding=5000), 1, give_up).rejected == rejected
        assert len(collector.logs) == 1 - rejected


@pytest.mark.parametrize("mutual", [False, True])
def test_tls_works_and_fails_without_its_certificates(protocol, connect, certificates, mutual):
    with Collector(protocol, tls=certificates, mutual_tls=mutual) as collector:
        missing = ["CLIENT_CERTIFICATE", "CLIENT_KEY"] if mutual else ["CERTIFICATE"]
        failure = first_failure(connect(collector.environ, **dict.fromkeys(missing, "")))
        assert f"cannot send logs to {collector.endpoint}" in failure.error
        assert collector.logs == []
        send(connect(collector.environ))
        assert len(collector.logs) == 3


def test_retryable_failures_are_retried_with_growing_waits(collector, connect):
    collector.script(
        Disconnect(), Unavailable(), Fail(502, "ABORTED"), Fail(504, "DATA_LOSS"), Throttle(0)
    )
    failures = []
    assert send(connect(collector.environ), failures.append).rejected == 0
    assert len(collector.logs) == 3
    waits = [failure.backoff for failure in failures]
    assert len(waits) == 5
    assert waits == sorted(set(waits))


@pytest.mark.parametrize(
    ("reply", "refusal"),
    [
        (Fail(400, "INVALID_ARGUMENT"), None),
        (Fail(500, "INTERNAL"), None),
        (Fail(408, "RESOURCE_EXHAUSTED"), None),
        (Unauthenticated(), Verdict.DENIED),
        (Fail(404, "UNIMPLEMENTED"), Verdict.UNSERVED),
    ],
)
def test_other_failures_are_counted_and_not_retried(collector, connect, reply, refusal):
    collector.script(reply)
    result = send(connect(collector.environ))
    assert (result.rejected, result.refusal) == (3, refusal)
    assert "scripted failure" in result.message
    assert len(collector.requests) == 1


@pytest.mark.parametrize(("claimed", "rejected"), [(2, 2), (0, 0), (99, 3), (-1, 0)])
def test_partial_success_is_counted_and_not_retried(collector, connect, claimed, rejected):
    collector.script(Accept(claimed, "too old"))
    result = send(connect(collector.environ))
    assert result.rejected == rejected
    assert result.message.endswith("too old")
    assert len(collector.requests) == 1


@pytest.mark.parametrize("bare", [False, True])
def test_the_servers_wait_is_passed_on(collector, connect, bare):
    collector.script(Throttle(7.5, bare_retry_info=bare))
    assert first_failure(connect(collector.environ)).retry_after == 7.5


def test_retry_after_may_be_a_date_or_nonsense(connect):
    date = email.utils.formatdate(time.time() + 60, usegmt=True)
    with Collector() as collector:
        collector.script(Throttle(date), Throttle("soon"), Throttle("inf"))
        waits = [first_failure(connect(collector.environ)).retry_after for _ in range(3)]
    assert waits == [pytest.approx(55, abs=5), 0, 3600]


def test_a_request_that_hangs_times_out_and_is_retried(collector, connect):
    senders = connect(collector.environ, TIMEOUT="500")
    collector.script(Hang())
    failures = []
    send(senders, failures.append)
    assert failures[0].failing_for >= 0.45
    assert [log.name for log in collector.logs][:3] == ["a", "b", "c"]


def test_a_restarted_collector_is_found_again_quickly(collector, connect):
    senders = connect(collector.environ)
    send(senders)
    collector.stop()
    first_failure(senders)
    collector.start()
    send(senders, lambda failure: give_up(failure) if failure.failing_for > 5 else time.sleep(0.02))
    assert len(collector.logs) == 6


@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_a_request_that_is_too_large_is_split(protocol, connect, compression):
    names = [str(number) for number in range(900)]
    request = logs_request(names[:500], "r1", 2000) + logs_request(names[500:], "r2", 2000)
    with Collector(protocol, max_bytes=100_000) as collector:
        sender = connect(collector.environ, COMPRESSION=compression)[0]
        assert sender.send(request, 900, give_up) == (0, "", None)
        assert [log.name for log in collector.logs] == names
        assert [log.resource["id"] for log in collector.logs] == ["r1"] * 500 + ["r2"] * 400


def test_a_refusal_before_the_body_is_through_is_heard_over_tls(connect, certificates):
    with Collector(tls=certificates, max_bytes=3 << 20) as collector:
        request = logs_request("abcdefgh", padding=2 << 20)
        assert connect(collector.environ)[0].send(request, 8, give_up) == (0, "", None)
        assert len(collector.logs) == 8


def test_a_request_over_a_quotas_burst_is_split_for_a_while(collector, connect, monkeypatch):
    def as_loki_counts(request):  # the resource again for each record
        counted = sum(len(log.resource["id"]) + len(log.body) for log in request.items)
        return Throttle(0) if counted > 100_000 else Accept()

    collector.default = as_loki_counts
    names = [str(number) for number in range(400)]
    request = logs_request(names, resource="r" * 700, padding=100)
    sender = connect(collector.environ)[0]
    waits = []

    def pause(failure):
        waits.append(failure.backoff)
        assert len(waits) < 10

    assert sender.send(request, 400, pause) == (0, "", None)
    assert [log.name for log in collector.logs] == names
    assert [len(each.items) for each in collector.requests] == [400, 400, 200, 100, 100, 100, 100]
    assert waits == sorted(waits)
    sender.send(request, 400, give_up)
    monkeypatch.setattr("stepring.otlp._sender._THROTTLED_LIMIT_S", 0)
    collector.default = Accept()
    sender.send(request, 400, give_up)
    assert len(collector.requests[-1].items) == 400


def test_an_outage_splits_nothing(collector, connect):
    collector.script(*[Unavailable()] * 4)
    connect(collector.environ)[0].send(logs_request("abcd", padding=2000), 4, lambda failure: None)
    assert [len(request.items) for request in collector.requests] == [4] * 5


def test_only_an_item_that_can_never_fit_is_lost(protocol, connect):
    request = logs_request("ab") + logs_request("X", padding=20_000) + logs_request("cd")
    with Collector(protocol, max_bytes=10_000) as collector:
        assert connect(collector.environ)[0].send(request, 5, give_up).rejected == 1
        assert [log.name for log in collector.logs] == ["a", "b", "c", "d"]


def test_out_of_range_can_mean_too_large(connect):
    with Collector("grpc") as collector:
        collector.script(Fail(grpc="OUT_OF_RANGE", message="decoded message length too large"))
        connect(collector.environ)[0].send(logs_request("abcd", padding=2000), 4, give_up)
        assert [len(request.items) for request in collector.requests] == [4, 2, 2]


def test_an_oversized_response_is_a_failure_and_is_not_retried(collector, connect):
    collector.script(Accept(message="x" * (5 << 20)))
    sender = connect(collector.environ)[0]
    assert sender.send(logs_request("abc", padding=2000), 3, give_up).rejected == 3
    assert len(collector.requests) == 1


def test_secrets_that_the_server_echoes_are_hidden(collector, connect):
    collector.script(Unauthenticated("tokens hunter2 and opensesame\nof tenant 7 expired at 17"))
    senders = connect(
        collector.environ,
        ENDPOINT=collector.endpoint.replace("//", "//me:opensesame@"),
        HEADERS="x-key=Bearer hunter2,x-tenant=7",
    )
    message = send(senders).message
    assert "tokens *** and *** of tenant *** expired at 17" in message
    assert "opensesame" not in message


def test_http_goes_through_a_proxy_except_to_loopback(connect, monkeypatch):
    with Collector() as proxy, Collector() as local:
        monkeypatch.setenv("http_proxy", proxy.endpoint.replace("//", "//u:p@"))
        monkeypatch.setenv("no_proxy", "elsewhere.invalid")
        send(connect({}, ENDPOINT="http://collector.invalid:4318"))
        send(connect(local.environ))
        (proxied,) = proxy.requests
        assert proxied.headers[":path"] == "http://collector.invalid:4318/v1/logs"
        assert proxied.headers["proxy-authorization"] == "Basic dTpw"
        assert len(local.logs) == 3


def test_an_https_proxy_is_spoken_to_over_tls_once_it_is_trusted(
    connect, certificates, monkeypatch
):
    with Collector(tls=certificates) as proxy:
        monkeypatch.setenv("http_proxy", proxy.endpoint.replace("//", "//u:%C3%A9@"))
        endpoint = "http://collector.invalid:4318"
        error = first_failure(connect({}, ENDPOINT=endpoint)).error
        assert "TLS through the proxy failed: [SSL: CERTIFICATE_VERIFY_FAILED]" in error
        monkeypatch.setenv("SSL_CERT_FILE", certificates.authority)
        send(connect({}, ENDPOINT=endpoint))
        (proxied,) = proxy.requests
        assert proxied.headers[":path"] == f"{endpoint}/v1/logs"
        assert proxied.headers["proxy-authorization"] == "Basic dTrDqQ=="


@pytest.mark.parametrize("secure", [False, True])
def test_tls_is_tunnelled_and_closing_ends_a_request_that_hangs(
    connect, certificates, monkeypatch, secure
):
    with (
        ThreadPoolExecutor() as pool,
        Collector(tls=certificates, mutual_tls=True) as collector,
        tunnelling_proxy(collector.port, certificates if secure else None) as proxy,
    ):
        monkeypatch.setenv("https_proxy", proxy.url.replace("//", "//u:p@"))
        monkeypatch.setenv("SSL_CERT_FILE", certificates.authority)
        senders = connect(collector.environ, ENDPOINT="https://collector.invalid", TIMEOUT="0")
        collector.script(Accept(), Hang())
        send(senders)
        assert "proxy-authorization" not in collector.requests[0].headers
        hung = pool.submit(first_failure, senders)
        collector.wait_for(lambda: len(collector.requests) == 2)
        senders[0].close()
        assert "closed" in hung.result(20).error
        assert proxy.asked == [("collector.invalid:443", "Basic dTpw")]


@pytest.mark.parametrize(
    ("scheme", "words"), [("https", "the proxy has no TLS"), ("socks5", "unsupported scheme")]
)
def test_a_proxy_of_another_scheme_is_named_and_gets_no_password(
    connect, monkeypatch, scheme, words
):
    with Collector() as proxy:
        monkeypatch.setenv("http_proxy", f"{scheme}://u:hunter2@127.0.0.1:{proxy.port}")
        error = first_failure(connect({}, ENDPOINT="http://collector.invalid:4318")).error
        assert words in error
        assert "hunter2" not in error
        assert proxy.requests == []


def test_a_connection_that_was_dropped_while_idle_is_no_failure(connect):
    with Collector() as collector:
        senders = connect(collector.environ)
        collector.script(Accept(), Disconnect())
        assert [send(senders), send(senders)] == [(0, "", None)] * 2


def test_the_programs_own_log_gets_nothing_of_our_requests(connect, caplog):
    caplog.set_level(logging.DEBUG)
    with Collector() as collector:
        send(connect({}, ENDPOINT=f"{collector.endpoint}?key=hunter2"))
        assert collector.requests[0].headers[":path"] == "/v1/logs?key=hunter2"
    logging.getLogger("urllib3.connectionpool").debug("the program's own")
    assert caplog.messages == ["the program's own"]


def test_only_an_inline_flusher_that_sends_over_http_loads_urllib3_in_the_trainer():
    script = """
        import sys, stepring

        sending, inline = {"endpoint": sys.argv[1]}, {"flusher": "inline"}
        for options in (sending, inline, sending | inline):
            stepring.start(shutdown_timeout=20, **options).close()
            print("urllib3" in sys.modules)
    """
    with Collector() as collector:
        assert run_script(script, collector.endpoint).stdout.split() == ["False", "False", "True"]


def test_protobuf_is_loaded_only_for_an_answer_that_says_something(protocol):
    script = """
        import os, sys
        from stepring.otlp import open_senders
        from stepring.config._destinations import resolve_destinations

        sender = open_senders(resolve_destinations(None, None, os.environ))[0]
        for _ in range(2):
            print(sender.send(b"", 1, None).rejected, "google.protobuf.message" in sys.modules)
    """
    with Collector(protocol) as collector:
        collector.script(Accept(), Accept(rejected=1, message="too old"))
        assert run_script(script, env=collector.environ).stdout == "0 False\n1 True\n"


def test_a_web_page_is_not_taken_for_success(connect):
    class SignInPage(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/html\r\n\r\n<html>Sign in")

    with HTTPServer(("127.0.0.1", 0), SignInPage) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        result = send(connect({}, ENDPOINT=f"http://127.0.0.1:{server.server_port}"))
    assert (result.rejected, result.refusal) == (3, Verdict.UNSERVED)


def test_the_stdout_exporter_loads_nothing_of_otlp():
    script = """
        import sys, stepring

        stepring.start(exporters=["stdout"]).close()
        assert "stepring.otlp" not in sys.modules
    """
    assert "PROCESS_START" in run_script(script).stdout
