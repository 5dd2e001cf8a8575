"""`stepring serve`."""

import contextlib
import os
import selectors
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from stepring.cli._arguments import RulesOption, WindowOption

_TRIM_EVERY_S = 5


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
    rules: RulesOption = None,
    window: WindowOption = None,
    forward: Annotated[
        str | None,
        typer.Option(metavar="ENDPOINT", help="An OTLP collector to send the findings to."),
    ] = None,
    zmq_in: Annotated[
        str | None,
        typer.Option(metavar="ENDPOINT", help="Bind this for DFTracer lines over ZeroMQ."),
    ] = None,
    zmq_out: Annotated[
        str | None,
        typer.Option(metavar="ENDPOINT", help="Push DFAnalyzer's fact envelopes to this."),
    ] = None,
    zmq_run: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="The run for those lines.", show_default="a new one"),
    ] = None,
    zmq_ranks: Annotated[
        int | None, typer.Option(metavar="N", help="How many ranks will send them.")
    ] = None,
) -> None:
    """Receive OTLP into run directories, serve their metrics, and say why they are slow."""
    from stepring.cli._memory import few_collections, give_back_memory, keep_heap_small
    from stepring.config import resolve_settings
    from stepring.diagnosis import load_rules
    from stepring.serve import (
        TOKEN_VARIABLE,
        FindingPrinter,
        Watch,
        forwarding,
        read_access,
        serving,
        serving_zeromq,
    )

    keep_heap_small()
    access = read_access(os.environ.get(TOKEN_VARIABLE), token_file, tls_cert, tls_key)
    options = resolve_settings({}, os.environ).options
    path = os.path.abspath(directory or options.dir)
    watch = Watch(path, load_rules(rules or options.rules, window))
    # A signal may go to any thread, so the main one waits for the byte that it writes.
    woken, wake = os.pipe()
    os.set_blocking(wake, False)
    signal.set_wakeup_fd(wake)
    for stop in (signal.SIGINT, signal.SIGTERM):
        signal.signal(stop, lambda *_: None)
    max_bytes = int(options.max_journal_mb * (1 << 20))
    with contextlib.ExitStack() as stack:
        enter = stack.enter_context
        enter(few_collections())
        forwarder = None if forward is None else enter(forwarding(forward, os.environ))
        urls = enter(serving(path, host, grpc_port, http_port, access, max_bytes, watch))
        streams = enter(serving_zeromq(path, zmq_in, zmq_out, zmq_run, zmq_ranks, max_bytes))
        watch.listeners.append(streams)
        print(f"Runs: {path}\nOTLP over gRPC: {urls.grpc}\nOTLP over HTTP: {urls.http}")
        print(f"Metrics: {urls.http}/metrics")
        if streams.pull:
            print(f"Trace lines, into {streams.run_path}: {streams.pull}")
        if streams.push:
            print(f"Fact envelopes: {streams.push}")
        sys.stdout.flush()
        enter(watch.watching(FindingPrinter(sys.stdout.fileno()), forwarder))
        with selectors.DefaultSelector() as waiting:
            waiting.register(woken, selectors.EVENT_READ)
            while not waiting.select(_TRIM_EVERY_S):
                give_back_memory()
