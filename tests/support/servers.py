"""Servers that others wrote, started on loopback."""

import contextlib
import socket
import subprocess
from importlib.util import find_spec
from pathlib import Path

from support.collector import PROTOCOLS
from support.processes import missing, wait_until


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def rotel(collector, protocol="grpc"):
    """The endpoint of an independent collector that forwards to `collector`."""
    package = find_spec("rotel")
    if package is None:
        missing("rotel is not installed")
    ports = dict(zip(PROTOCOLS, free_ports(2), strict=True))
    command = [
        *(Path(package.origin).with_name("rotel-agent"), "start"),
        f"--otlp-grpc-endpoint=127.0.0.1:{ports['grpc']}",
        f"--otlp-http-endpoint=127.0.0.1:{ports['http/protobuf']}",
        *("--exporter=otlp", f"--otlp-exporter-endpoint={collector.endpoint}"),
        *("--otlp-exporter-protocol=http", "--batch-timeout=50ms"),
    ]
    with subprocess.Popen(command) as agent:
        try:
            wait_until(lambda: listening(ports[protocol]))
            yield f"http://127.0.0.1:{ports[protocol]}"
        finally:
            agent.kill()
