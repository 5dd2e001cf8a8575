"""What a trainer asks of its flusher's metrics and samples, and how it hears what went wrong."""

import os
from collections.abc import Mapping
from typing import NamedTuple, TypedDict

from stepring.recording._identity import Identity, digest, stream_prefix
from stepring.recording._options import Settings
from stepring.recording._warn import warn_once

_INTERVAL_VARIABLE = "OTEL_METRIC_EXPORT_INTERVAL"
_DEFAULT_INTERVAL_S = 60.0
_LONGEST_NOTE = 16 << 10


class MetricsPlan(TypedDict):
    host: str
    port: int | None
    textfile: str | None
    interval: float  # seconds between OTLP requests
    rules: str | None
    announce: bool  # whether findings go out as log records


class SamplingPlan(NamedTuple):
    interval: float
    dcgm_url: str | None
    dcgm_counters: str | None
    max_bytes: int


def plan_sampling(settings: Settings) -> SamplingPlan | None:
    options = settings.options
    if not options.sample_interval:
        return None
    return SamplingPlan(
        interval=options.sample_interval,
        dcgm_url=options.dcgm_url,
        dcgm_counters=options.dcgm_counters,
        max_bytes=int(options.max_journal_mb * (1 << 20)),
    )


def plan_metrics(
    settings: Settings, identity: Identity, *, shared: bool, own_format: bool
) -> MetricsPlan | None:
    """None if they have nowhere to go.

    `shared` is whether the flusher serves a whole node, and `own_format` whether its log records
    are stepring's, and not HyperPod's.
    """
    announce = own_format and "logs" in settings.destinations
    options, sent = settings.options, "metrics" in settings.destinations
    if not (sent or announce or options.metrics_port or options.metrics_textfile_dir):
        return None
    if identity.child and not shared:  # its series would have the labels of its parent's
        return None
    textfile = None
    if options.metrics_textfile_dir is not None:
        # The same at each restart, or the node exporter would find each series twice.
        name = digest(identity.run, os.uname().nodename)[:16]
        name += "" if shared else f"-{identity.rank}"
        textfile = os.path.join(options.metrics_textfile_dir, f"stepring-{name}.prom")
    return MetricsPlan(
        host=options.metrics_host,
        port=options.metrics_port,
        textfile=textfile,
        interval=export_interval(os.environ) if sent else _DEFAULT_INTERVAL_S,
        rules=options.rules,
        announce=announce,
    )


def note_path(run_path: str, key: str) -> str:
    """Where a flusher, which has no standard error, lists its problems, one a line."""
    return os.path.join(run_path, "export", f"{stream_prefix(key)}.metrics")


def relay_note(path: str) -> bool:
    """Warn of each problem in the note. False if the flusher has yet to write one."""
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            problems = file.read(_LONGEST_NOTE).splitlines()
    except OSError:
        return False
    for problem in problems:
        warn_once(problem, f"{problem} Training goes on.")
    return True


def export_interval(environ: Mapping[str, str]) -> float:
    if text := environ.get(_INTERVAL_VARIABLE, "").strip():
        if text.isascii() and text.isdigit() and len(text) < 10 and int(text) >= 100:
            return int(text) / 1000
        warn_once(
            _INTERVAL_VARIABLE,
            f"ignoring {_INTERVAL_VARIABLE}: it must be a whole number of milliseconds, from 100"
            " to 999999999",
        )
    return _DEFAULT_INTERVAL_S
