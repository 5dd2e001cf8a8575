"""`stepring serve`."""

import os
import resource
import signal
from pathlib import Path
from typing import Annotated

import typer


def serve(
    directory: Annotated[
        Path | None,
        typer.Option("--dir", help="Where the runs are kept.", show_default="the dir option"),
    ] = None,
    grpc_port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = 4317,
    http_port: Annotated[int, typer.Option(min=0, max=65535, help="Also has /metrics.")] = 4318,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    token_file: Annotated[
        Path | None,
        typer.Option(
            help="Holds the bearer token to require.", show_default="STEPRING_SERVE_TOKEN"
        ),
    ] = None,
    tls_cert: Annotated[Path | None, typer.Option(help="A certificate chain, as PEM.")] = None,
    tls_key: Annotated[Path | None, typer.Option(help="Its private key, as PEM.")] = None,
) -> None:
    """Receive OTLP into run directories, and serve their metrics."""
    from stepring.recording._options import resolve_settings
    from stepring.serve._access import TOKEN_VARIABLE, read_access
    from stepring.serve._server import serving

    access = read_access(os.environ.get(TOKEN_VARIABLE), token_file, tls_cert, tls_key)
    options = resolve_settings({}, os.environ).options
    path = os.path.abspath(directory or options.dir)
    # Each sending process takes a file, and each node a socket.
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    # A signal may go to any thread, so the main one waits for the byte that it writes.
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda *_: None)
    max_bytes = int(options.max_journal_mb * (1 << 20))
    with serving(path, host, grpc_port, http_port, access, max_bytes) as urls:
        print(f"Runs: {path}\nOTLP over gRPC: {urls.grpc}\nOTLP over HTTP: {urls.http}")
        print(f"Metrics: {urls.http}/metrics", flush=True)
        os.read(woken, 1)
