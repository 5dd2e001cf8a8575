"""Writes a run as a trace for the Perfetto UI."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

from stepring._atomic import whole_or_nothing
from stepring.files._export import Advance
from stepring.files._nesting import Boundary, Nester, Slice, Value
from stepring.files._perfetto_counters import write_counters
from stepring.files._slices import BACKGROUND, read_slices
from stepring.files._sorter import Sorter, explaining_sort_errors
from stepring.model.report import Fault, Finding, Report, to_json
from stepring.run import Process, split_uses

if TYPE_CHECKING:
    from stepring.files._perfetto_trace import Trace

_THREAD = 0xFFFFFFFF
_SAVING = -1  # the track of checkpoints' background parts


def write_perfetto(
    run_path: str, processes: list[Process], report: Report, output: str, advance: Advance
) -> None:
    """The run's latest use, which `report` is about."""
    from stepring.files._perfetto_trace import Trace  # nothing else should wait for its classes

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
        trace.flush()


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
        whose = "job" if fault.rank is None else f"rank {fault.rank}"
        name, time_ns = f"{whose}: {fault.kind}", fault.time_ns
        yield Slice(time_ns, time_ns, name, 0, None, None, dict(_arguments(fault)))


def _findings(report: Report) -> Iterator[Slice]:
    for finding in report.findings:
        name = finding.type + ("" if finding.rank is None else f": rank {finding.rank}")
        start_ns, end_ns = finding.start_ns, finding.end_ns
        yield Slice(start_ns, max(start_ns, end_ns), name, 0, None, "ok", dict(_arguments(finding)))


def _arguments(part: Fault | Finding) -> Iterator[tuple[str, Value]]:
    """Its JSON, flattened, without its times or what is empty."""
    for outer, content in to_json(part).items():
        for inner, value in content.items() if isinstance(content, dict) else [(None, content)]:
            key = outer if inner is None else f"{outer}_{inner}"
            if value not in (None, []) and not key.endswith("_ns"):
                yield key, ", ".join(map(str, value)) if isinstance(value, list) else value


def _write_process(
    trace: "Trace", group: int, run_path: str, process: Process, advance: Advance
) -> None:
    threads: dict[int, int] = {}
    training: int | None = None
    with explaining_sort_errors(), contextlib.closing(Sorter()) as sorter:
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
    trace: "Trace", parent: int, slices: Iterable[Slice], place: Callable[[int], tuple[str, int]]
) -> None:
    """Each lane is a track, since Perfetto drops slices that partly overlap on one."""
    nester = Nester()
    tracks: dict[tuple[int, int], int] = {}

    def track_of(span: Slice, lane: int) -> int:
        if (span.track, lane) not in tracks:
            name, order = place(span.track)
            tracks[span.track, lane] = trace.track(name, parent, order)
        return tracks[span.track, lane]

    def end(boundaries: Iterable[Boundary]) -> None:
        for _, lane, span in boundaries:
            trace.end(track_of(span, lane), span.end_ns)

    for span in slices:
        end(nester.close(span.start_ns))
        arguments = span.attributes
        if span.step is not None:
            arguments["step"] = span.step
        if span.status not in (None, "ok"):
            arguments["stepring.status" if "status" in arguments else "status"] = span.status
        trace.begin(track_of(span, 0 if span.status is None else nester.open(span).lane), span)
    end(nester.close())
