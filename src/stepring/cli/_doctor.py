"""`stepring doctor`: tries each thing that a recorder would need here."""

import contextlib
import os
import re
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple

from rich.console import Console
from rich.table import Table
from rich.text import Text

from stepring._start import start
from stepring._words import counted, plain
from stepring.config import (
    Settings,
    describe_endpoint,
    describe_job,
    launcher_rank,
    object_store_trouble,
    require_room,
    resolve_settings,
    sampling_config,
    shared_run_name,
)
from stepring.devices import Rank, Source, source_openers
from stepring.live import follow
from stepring.otlp import Verdict, open_senders
from stepring.recording import uses_cycle_counter

_MIB = 1 << 20
_RANKS_ON_A_NODE = 8
_PROBE_TIMEOUT_S = 5.0
_STYLES = {"ok": "green", "note": "yellow", "FAIL": "bold red"}


class _Result(NamedTuple):
    verdict: Literal["ok", "note", "FAIL"]
    subject: str
    detail: str


def examine(console: Console) -> bool:
    """Print the settings and the checks. True if none failed."""
    try:
        settings = resolve_settings({}, os.environ)
    except ValueError as error:
        results = [_Result("FAIL", "settings", str(error))]
    else:
        console.print(_settings_table(settings), "")
        results = [
            _shared_memory(settings),
            _clock(),
            _run_directory(settings.options.dir),
            _trial_recording(settings),
            *_endpoints(settings),
            *_sources(settings),
        ]
    table = Table(box=None, show_header=False, pad_edge=False)
    table.add_column(no_wrap=True)
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for verdict, subject, detail in results:
        table.add_row(Text(verdict, _STYLES[verdict]), subject, Text(plain(detail)))
    console.print(table)
    return all(result.verdict != "FAIL" for result in results)


def _settings_table(settings: Settings) -> Table:
    values: dict[str, object] = settings.options._asdict()
    values["exporters"] = ", ".join(settings.options.exporters) or "none"
    values["run"] = values["run"] or shared_run_name(os.environ) or "(made at start)"
    if values["rank"] is None:
        values["rank"] = launcher_rank(os.environ) or 0
    destination = next(iter(settings.destinations.values()), None)
    values["endpoint"] = describe_endpoint(destination) if destination else None
    if values["dcgm_url"] is not None:
        values["dcgm_url"] = re.sub(r"//.*@", "//", str(values["dcgm_url"])).partition("?")[0]
    values["protocol"] = destination["protocol"] if destination else None

    table = Table(box=None, header_style="dim", pad_edge=False)
    for heading in ("option", "value", "from"):
        table.add_column(heading, overflow="fold")
    for name, value in values.items():
        text = "-" if value is None else f"{value:.10g}" if isinstance(value, float) else value
        table.add_row(name, Text(plain(text)), Text(plain(settings.sources[name])))
    return table


def _shared_memory(settings: Settings) -> _Result:
    directory, ring_bytes = settings.options.shm_dir, int(settings.options.ring_mb * _MIB)
    remedy = "Enlarge it (Docker: --shm-size), or set STEPRING_SHM_DIR or STEPRING_RING_MB"
    try:
        require_room(directory, ring_bytes)
        tempfile.TemporaryFile(dir=directory).close()
        free = _free_bytes(directory)
    except OSError as error:
        problem = f"{directory} cannot hold a ring ({error.strerror}), so rings go on disk"
        return _Result("FAIL", "shared memory", f"{problem}. {remedy}.")
    detail = f"{directory} has {free / _MIB:,.0f} MB free"
    if free < 2 * _RANKS_ON_A_NODE * ring_bytes:
        detail += f", and {_RANKS_ON_A_NODE} ranks would take over half of that. {remedy}."
        return _Result("note", "shared memory", detail)
    return _Result("ok", "shared memory", detail)


def _free_bytes(directory: str) -> int:
    space = os.statvfs(directory)
    return space.f_bavail * space.f_frsize


def _clock() -> _Result:
    if uses_cycle_counter():
        return _Result("ok", "clock", "the cycle counter, which the kernel trusts")
    began = time.perf_counter_ns()
    for _ in range(10_000):
        time.monotonic_ns()
    cost = (time.perf_counter_ns() - began) / 10_000
    detail = "the kernel does not keep time by the cycle counter, so each event reads"
    return _Result("note", "clock", f"{detail} CLOCK_MONOTONIC, for up to {cost:.0f} ns")


def _run_directory(directory: str) -> _Result:
    existing = directory
    while not os.path.exists(existing):
        existing = os.path.dirname(existing)
    if trouble := object_store_trouble(existing):
        return _Result("FAIL", "run directory", trouble)
    try:
        with tempfile.TemporaryFile(dir=existing, buffering=0) as file:
            file.write(bytes(4096))
        free = _free_bytes(existing)
    except OSError as error:
        problem = f"cannot write to {directory} ({error.strerror})"
        return _Result("FAIL", "run directory", f"{problem}. Set STEPRING_DIR to another.")
    detail = f"{directory} is writable, with {free / _MIB:,.0f} MB free"
    return _Result("ok" if free > 100 * _MIB else "note", "run directory", detail)


def _trial_recording(settings: Settings) -> _Result:
    with tempfile.TemporaryDirectory() as scratch:
        with start(dir=scratch, run="doctor", exporters=[], disabled=False) as recorder:
            recorder.emit("TRIAL")
            helped = recorder._connection is not None and recorder._connection.helped
        if recorder.flush() and follow(recorder.path).report().state == "finished":
            if not helped and settings.options.flusher == "process":
                return _Result("note", "flusher", "no helper can start, so a crash is seen late")
            host = "a helper process" if helped else "a thread"
            return _Result("ok", "flusher", f"a trial event reached the journal through {host}")
    return _Result("FAIL", "flusher", "a trial event did not reach the journal; see the warning")


def _sources(settings: Settings) -> list[_Result]:
    sampling = sampling_config(settings.options)
    if sampling is None or settings.options.flusher == "inline":
        why = "sample_interval is 0" if sampling is None else "an inline flusher takes none"
        return [_Result("note", "devices", f"there are no samples: {why}")]
    myself = [Rank(0, os.getpid(), describe_job(os.environ))]
    complaints: list[str] = []
    results: dict[str, _Result] = {}

    def probe(name: str, opener: Callable[[], Source | None]) -> None:
        try:
            if (source := opener()) is None:
                results[name] = _Result("ok", "devices", f"{name}: absent")
                return
            with contextlib.closing(source):
                found = Counter(reading.device.kind for reading in source.read())
            seen = ", ".join(counted(n, kind.replace("gpu", "GPU")) for kind, n in found.items())
            results[name] = _Result("ok", "devices", f"{name}: present, {seen or 'no readings'}")
        except Exception as error:
            results[name] = _Result("note", "devices", f"{name}: {error}")

    probes = []
    for name, opener in source_openers(sampling, os.curdir, lambda: myself, complaints.append):
        results[name] = _Result("note", "devices", f"{name}: no answer in time")
        probes.append(threading.Thread(target=probe, args=(name, opener), daemon=True))
        probes[-1].start()
    deadline = time.monotonic() + _PROBE_TIMEOUT_S
    for thread in probes:
        thread.join(max(deadline - time.monotonic(), 0))
    return [*results.values(), *(_Result("note", "devices", each) for each in complaints)]


def _endpoints(settings: Settings) -> Iterator[_Result]:
    if not settings.destinations:
        yield _Result("ok", "endpoint", "nothing is exported; STEPRING_ENDPOINT turns that on")
        return
    destinations = {signal: each.copy() for signal, each in settings.destinations.items()}
    for destination in destinations.values():
        destination["timeout"] = min(destination["timeout"] or _PROBE_TIMEOUT_S, _PROBE_TIMEOUT_S)
    try:
        senders = open_senders(destinations)
    except ImportError as error:
        yield _Result("FAIL", "endpoint", str(error))
        return
    answers = [sender.probe() for sender in senders]
    takes_any = any(verdict is Verdict.ACCEPTED for verdict, _ in answers)
    for sender, (verdict, problem) in zip(senders, answers, strict=True):
        if verdict is Verdict.ACCEPTED:
            yield _Result(
                "ok", "endpoint", f"{describe_endpoint(sender.destination)} takes {sender.signal}"
            )
        else:
            # Many back ends take only some signals, and those still get through.
            harmless = verdict is Verdict.UNSERVED and takes_any
            yield _Result("note" if harmless else "FAIL", "endpoint", problem)
    for sender in senders:
        sender.close()
