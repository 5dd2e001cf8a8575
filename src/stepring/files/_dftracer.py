"""Writes a run as DFTracer traces, one for each rank."""

import json
import os
from collections import Counter, defaultdict

from isal import igzip

from stepring import _core
from stepring._atomic import new_directory
from stepring._ids import digest
from stepring.files._export import Advance, folded_events, slice_source
from stepring.run import Process, split_uses


def write_dftracer(run_path: str, processes: list[Process], output: str, advance: Advance) -> None:
    """The run's latest use. A rank's file has all its attempts and children, by pid."""
    if output == "-":
        raise ValueError("DFTracer traces are a file for each rank: give -o a directory")
    use = split_uses(processes)[-1]
    pids = {process: pid for pid, process in enumerate(use.processes, 1)}
    by_rank: dict[int, list[Process]] = defaultdict(list)
    for process in use.processes:
        by_rank[process.rank].append(process)
    size = max(by_rank, default=0) + 1
    with new_directory(output) as directory:
        for rank, members in by_rank.items():
            path = os.path.join(directory, f"trace-{rank}-of-{size}.pfw.gz")
            with igzip.IGzipFile(path, "wb", compresslevel=2) as file:
                file.write(b"[\n")
                for process in members:
                    source, host = slice_source(run_path, process), process.host or "unknown"
                    who = pids[process], rank, process.first_ns, host, _describe(process)
                    _core.write_trace(source, *who, _hash, file.write, advance)
                file.write(b"]\n")


def _hash(name: str) -> str:
    return digest(name)[:16]


def _describe(process: Process) -> str:
    """As text, since DFTracer's `args` are flat."""
    facts = process.facts
    about = {key: text for key, text in facts["about"].items() if not key.startswith(".")}
    about.pop("stepring.clock_offset_ns", None)  # the times have been corrected
    losses = Counter(facts["losses"])
    losses["missing"] += folded_events(process)
    description = {
        "resource": about | {"service.instance.id": facts["process"]},
        "child": not process.is_rank,
        "steps_given": facts["steps_given"],
        "losses": {kind: count for kind, count in losses.items() if count},
    }
    return json.dumps(description, separators=(",", ":"))
