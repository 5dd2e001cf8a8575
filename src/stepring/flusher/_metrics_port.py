"""The port that Prometheus scrapes."""

import contextlib
import socket
import socketserver
import threading
from http.server import BaseHTTPRequestHandler

from stepring.live import CONTENT_TYPE, RunSeries, format_points

_MAX_CONNECTIONS = 16


class MetricsPort(socketserver.ThreadingTCPServer):
    """Answers on daemon threads until `stop`. Raises OSError if it cannot listen.

    Not an HTTPServer, which asks DNS for its own name as it starts.
    """

    allow_reuse_address = True
    daemon_threads = True

    def __init__(self, host: str, port: int, series: RunSeries) -> None:
        self.address_family = socket.AF_INET6 if ":" in host else socket.AF_INET
        super().__init__((host, port), _Handler)
        self.series = series
        self._open: list[socket.socket] = []
        self._stopping = threading.Event()
        threading.Thread(target=self._accept, name="stepring-scrapes", daemon=True).start()

    def stop(self) -> None:
        self._stopping.set()
        # Unlike closing, this frees the port even if forked workers have inherited the socket.
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def handle_error(self, request: object, client_address: object) -> None:
        """A scraper that hangs up is nothing to print in a trainer's log."""

    def _accept(self) -> None:
        with self.socket:
            while not self._stopping.is_set():
                try:
                    request, address = self.get_request()
                    # With the inline flusher, each connection takes one of the trainer's files.
                    self._open = [each for each in self._open if each.fileno() >= 0]
                    if len(self._open) >= _MAX_CONNECTIONS:
                        request.close()
                        continue
                    self._open.append(request)
                    self.process_request(request, address)
                except (OSError, RuntimeError):  # stopped, or out of descriptors or threads
                    self._stopping.wait(0.1)


class _Handler(BaseHTTPRequestHandler):
    server: MetricsPort
    timeout = 10

    def do_GET(self) -> None:
        if self.path.partition("?")[0] != "/metrics":
            self._answer(404, b"the metrics are at /metrics\n")
            return
        try:
            body = format_points(self.server.series.collect().points)
        except Exception as error:  # Prometheus then shows the target as down
            self._answer(500, f"{error}\n".encode(errors="replace"))
        else:
            self._answer(200, body)

    def _answer(self, status: int, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", CONTENT_TYPE)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        """Nor is a scrape."""
