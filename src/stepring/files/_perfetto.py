"""Writes a run as a trace for the Perfetto UI."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from stepring._atomic import whole_or_nothing
from stepring.files._export import Advance
from stepring.files._nesting import Edge, Nester, Slice
from stepring.files._perfetto_counters import write_counters
from stepring.files._perfetto_trace import BEGIN, END, INSTANT, Trace
from stepring.files._slices import BACKGROUND, read_slices
from stepring.files._sorter import Sorter, room_to_sort
from stepring.model.report import Report, to_json
from stepring.run import Process, split_uses

_THREAD = 0xFFFFFFFF
_SAVING = -1  # the track of checkpoints' background parts


def write_perfetto(
    run_path: str, processes: list[Process], report: Report, output: str, advance: Advance
) -> None:
    """The run's latest use, which `report` is about."""
    use = split_uses(processes)[-1]
    attempt_of = {p: n for n, each in enumerate(use.attempts, 1) for p in each.ranks.values()}
    members = sorted(use.processes, key=lambda each: (each.rank, not each.is_rank, each.first_ns))
    with whole_or_nothing(output) as file:
        trace = Trace(file)
        # Only a track's children can be given an order, so ranks are groups under one root.
        job = trace.track(report.run)
        attempts = [
            Slice(each.first_ns, each.last_ns, f"attempt {n}", 0, None, "ok", {"state": each.state})
            for n, each in enumerate(use.attempts, 1)
        ]
        overview = {"Attempts": attempts, "Faults": _faults(report), "Findings": _findings(report)}
        for order, (title, slices) in enumerate(overview.items()):
            in_order = sorted(slices, key=lambda span: (span.start_ns, -span.end_ns))
            _write(trace, job, in_order, {0: (title, order)}.__getitem__)
        for order, process in enumerate(members, len(overview)):
            attempt = attempt_of.get(process) if len(use.attempts) > 1 else None
            group = trace.track(_title(process, attempt), job, order)
            _write_process(trace, group, run_path, process, advance)
        write_counters(trace, job, len(overview) + len(members), run_path, use)


def _title(process: Process, attempt: int | None) -> str:
    parts = [f"rank {process.rank}"]
    if not process.is_rank:
        role = "child" if process.facts["child"] else "launcher"
        parts.append(f"{role} {process.facts['about'].get('process.pid', process.stream[-8:])}")
    elif attempt is not None:
        parts.append(f"attempt {attempt}")
    return ", ".join(parts) + (f" ({process.host})" if process.host else "")


def _faults(report: Report) -> Iterator[Slice]:
    for fault in report.faults:
        name, time_ns = f"rank {fault.rank}: {fault.kind}", fault.time_ns
        yield Slice(time_ns, time_ns, name, 0, None, None, _flat(to_json(fault)))


def _findings(report: Report) -> Iterator[Slice]:
    for finding in report.findings:
        name = finding.type + ("" if finding.rank is None else f": rank {finding.rank}")
        start_ns, end_ns = finding.start_ns, finding.end_ns
        yield Slice(start_ns, max(start_ns, end_ns), name, 0, None, "ok", _flat(to_json(finding)))


def _flat(content: dict[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in content.items():
        if isinstance(value, dict):
            flat |= {f"{key}_{inner}": each for inner, each in _flat(value).items()}
        elif value not in (None, []) and not key.endswith("_ns"):
            flat[key] = ", ".join(map(str, value)) if isinstance(value, list) else value
    return flat


def _write_process(
    trace: Trace, group: int, run_path: str, process: Process, advance: Advance
) -> None:
    threads: dict[int, int] = {}
    training: int | None = None
    with room_to_sort(), contextlib.closing(Sorter()) as sorter:
        for span in read_slices(run_path, process, lambda events: advance(events // 2)):
            if span.name == "BATCH" and training is None:
                training = span.track & _THREAD
            elif span.name == BACKGROUND:
                span = span._replace(track=_SAVING)
            sorter.add(0, span)

        def place(track: int) -> tuple[str, int]:
            if track == _SAVING:
                return "background checkpoints", 1
            thread, task = track & _THREAD, track >> 32
            name = f"thread {thread}" if thread else "process"
            order = 0 if thread == training else threads.setdefault(thread, len(threads) + 1)
            # A track for each task would be thousands of rows.
            return (f"{name}, tasks", 2 * order + 1) if task else (name, 2 * order)

        _write(trace, group, _counted(sorter.in_order(0), advance), place)


def _counted(slices: Iterable[Slice], advance: Advance) -> Iterator[Slice]:
    """A span is two events, and this is the second half of the work on them."""
    for number, span in enumerate(slices, 1):
        if number % 1024 == 0:
            advance(1024)
        yield span


def _write(
    trace: Trace, parent: int, slices: Iterable[Slice], place: Callable[[int], tuple[str, int]]
) -> None:
    """Each lane is a track, since Perfetto drops slices that partly overlap on one."""
    nester = Nester()
    tracks: dict[tuple[int, int], int] = {}

    def track_of(span: Slice, lane: int) -> int:
        if (span.track, lane) not in tracks:
            name, order = place(span.track)
            tracks[span.track, lane] = trace.track(name, parent, order)
        return tracks[span.track, lane]

    def end(edges: Iterable[Edge]) -> None:
        for _, lane, span in edges:
            trace.event(END, track_of(span, lane), span.end_ns)

    for span in slices:
        end(nester.close(span.start_ns))
        arguments = span.attributes
        if span.step is not None:
            arguments["step"] = span.step
        if span.status not in (None, "ok"):
            arguments["stepring.status" if "status" in arguments else "status"] = span.status
        kind, lane = (INSTANT, 0) if span.status is None else (BEGIN, nester.open(span).lane)
        trace.event(kind, track_of(span, lane), span.start_ns, span.name, arguments)
    end(nester.close())
