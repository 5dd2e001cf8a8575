"""Writes a run as a trace for the Perfetto UI."""

from collections.abc import Iterator

from stepring._atomic import whole_or_nothing
from stepring._core import PerfettoTrace, Slice
from stepring.files._export import Advance, slice_source
from stepring.files._perfetto_counters import write_counters
from stepring.files._values import encodable
from stepring.model.report import Fault, Finding, Report, to_json
from stepring.run import Process, split_uses


def write_perfetto(
    run_path: str, processes: list[Process], report: Report, output: str, advance: Advance
) -> None:
    """The run's latest use, which `report` is about."""
    use = split_uses(processes)[-1]
    attempt_of = {p: n for n, each in enumerate(use.attempts, 1) for p in each.ranks.values()}
    members = sorted(use.processes, key=lambda each: (each.rank, not each.is_rank, each.first_ns))
    with whole_or_nothing(output) as file:
        trace = PerfettoTrace(file.write)
        # Only a track's children can be given an order, so ranks are groups under one root.
        job = trace.track(encodable(report.run), 0, 0, None)
        attempts = [
            Slice(each.first_ns, each.last_ns, f"attempt {n}", 0, None, "ok", {"state": each.state})
            for n, each in enumerate(use.attempts, 1)
        ]
        overview = {"Attempts": attempts, "Faults": _faults(report), "Findings": _findings(report)}
        for order, (title, slices) in enumerate(overview.items()):
            in_order = sorted(slices, key=lambda span: (span.start_ns, -span.end_ns))
            trace.add_row(title, job, order, in_order)
        for order, process in enumerate(members, len(overview)):
            attempt = attempt_of.get(process) if len(use.attempts) > 1 else None
            group = trace.track(_title(process, attempt), job, order, None)
            trace.add_process(group, slice_source(run_path, process), advance)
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


def _arguments(part: Fault | Finding) -> Iterator[tuple[str, object]]:
    """Its JSON, flattened, without its times or what is empty."""
    for outer, content in to_json(part).items():
        for inner, value in content.items() if isinstance(content, dict) else [(None, content)]:
            key = outer if inner is None else f"{outer}_{inner}"
            if value not in (None, []) and not key.endswith("_ns"):
                if isinstance(value, list):
                    value = ", ".join(map(str, value))
                yield key, str(value) if isinstance(value, dict) else value
