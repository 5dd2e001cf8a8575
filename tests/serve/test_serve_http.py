"""The HTTP port's limits on time and connections."""

import contextlib
import socket
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPResponse

import pytest
import trustme

from stepring.serve import _http, _limits
from stepring.serve._access import Access, Tls
from stepring.serve._scrape import Scrape
from stepring.serve._store import Store
from support.processes import wait_until
from support.serving import fetch, hyperpod_request

HEAD = b"POST /v1/logs HTTP/1.1\r\nHost: x\r\nContent-Type: application/x-protobuf\r\n"
STALLED = HEAD + b"Content-Length: 9\r\n\r\n1"


class SlowStore(Store):
    """Holds each request until it is told to go on."""

    def __init__(self):
        super().__init__(".", 1 << 30)
        self.entered, self.go_on = threading.Event(), threading.Event()

    def export(self, signal, body):
        self.entered.set()
        assert self.go_on.wait(20)
        return super().export(signal, body)


def serving(store=None, tls=None):
    store = store or Store(".", 1 << 30)
    return _http.serving_http("127.0.0.1", 0, store, Scrape(".", None), Access(tls=tls))


def connect(port, sent=b""):
    connection = socket.create_connection(("127.0.0.1", port), timeout=20)
    connection.sendall(sent)
    return connection


def answer(port, sent):
    with connect(port, sent) as connection:
        response = HTTPResponse(connection)
        response.begin()
        return response.status, response.getheader("Retry-After"), response.read()


def post(port, context=None):
    url = f"{'https' if context else 'http'}://127.0.0.1:{port}/v1/logs"
    return fetch(url, hyperpod_request((1, "X", {})), context)[0]


def test_bad_framing_is_refused_and_prints_nothing(caplog, capfd):
    with serving() as port:
        connect(port, STALLED).close()
        for rest in b"", b"Content-Length: -1\r\n", b"Transfer-Encoding: chunked\r\n\r\nzz\r\n":
            assert answer(port, HEAD + rest + b"\r\n")[0] == 400
        assert answer(port, HEAD + b"Content-Length: 4194305\r\n\r\n")[0] == 413
        assert post(port) == 200
    assert (caplog.messages, capfd.readouterr().err) == ([], "")


def test_a_stalled_sender_loses_its_worker(monkeypatch):
    monkeypatch.setattr(_limits, "WORKERS", 1)
    monkeypatch.setattr(_http, "_BODY_S", 0.3)
    with serving() as port:
        status, retry_after, body = answer(port, STALLED)
        assert (status, retry_after, b"to arrive" in body) == (503, "5", True)
        assert post(port) == 200


def test_with_every_worker_busy_a_sender_is_told_to_wait_and_a_scrape_is_not(monkeypatch):
    monkeypatch.setattr(_limits, "WORKERS", 1)
    monkeypatch.setattr(_http, "_QUEUE_S", 0.1)
    with serving(store := SlowStore()) as port, ThreadPoolExecutor() as pool:
        first = pool.submit(post, port)
        assert store.entered.wait(20)
        assert (post(port), fetch(f"http://127.0.0.1:{port}/metrics")[0]) == (503, 200)
        store.go_on.set()
        assert first.result() == 200


def test_a_request_under_way_is_answered_before_the_server_stops():
    with ThreadPoolExecutor() as pool:
        with serving(store := SlowStore()) as port, connect(port) as idle:
            under_way = pool.submit(post, port)
            assert store.entered.wait(20)
            waiting = idle.dup()  # it is closed once the server has begun to stop
            pool.submit(lambda: (waiting.recv(1), waiting.close(), store.go_on.set()))
        assert under_way.result() == 200


@pytest.mark.parametrize("sent", [b"", HEAD])
def test_a_silent_connection_is_closed(monkeypatch, sent):
    monkeypatch.setattr(_http, "_IDLE_S", 1)
    with serving() as port, connect(port, sent) as connection:
        assert connection.recv(1) == b""


def test_connections_are_limited_even_before_their_tls_handshake(monkeypatch):
    monkeypatch.setattr(_limits, "MAX_CONNECTIONS", 2)
    authority, ours = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("127.0.0.1").configure_cert(ours)
    authority.configure_trust(theirs := ssl.create_default_context())

    def taken():
        with contextlib.suppress(OSError):
            return post(port, theirs) == 200

    with serving(tls=Tls(ours, b"", b"")) as port, connect(port):
        with connect(port):
            assert not taken()
        wait_until(taken)
