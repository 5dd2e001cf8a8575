"""Writes a run as event lines or as Parquet."""

from collections.abc import Callable

import numpy as np

from stepring import _core
from stepring._atomic import whole_or_nothing
from stepring.model import STATUS_NAMES, samples_path
from stepring.run import Process, span_rows, split_uses

Advance = Callable[[int], None]  # by a number of events


def folded_events(process: Process) -> int:
    """How many are known only by their totals, and so are in no export."""
    return folded["events"] if (folded := process.facts["folded"]) else 0


def slice_source(run_path: str, process: Process) -> _core.SliceSource:
    return _core.SliceSource(run_path, process.stream, process.shift_ns, process.last_ns)


def write_lines(
    run_path: str, processes: list[Process], output: str, advance: Advance, *, samples: bool
) -> None:
    """Every event, a process at a time, and then each flusher's samples."""
    streams = [(run_path, process.stream) for process in processes]
    if samples:
        folder = samples_path(run_path)
        streams += [(folder, stream) for stream in _core.list_streams(folder)]
    with whole_or_nothing(output) as file:
        for path, stream in streams:
            feed = _core.LineFeed(path, stream)
            while (lines := feed.next()) is not None:
                file.write(lines)
                advance(lines.count(b"\n"))


def write_parquet(run_path: str, processes: list[Process], output: str, advance: Advance) -> None:
    """A row for each span."""
    try:
        import pyarrow as pa
        import pyarrow.parquet as pq
    except ImportError:
        raise ImportError("Parquet needs stepring's `parquet` extra: pip install pyarrow") from None

    place: dict[Process, tuple[int, int | None]] = {}
    for use_number, use in enumerate(split_uses(processes), 1):
        place |= dict.fromkeys(use.others, (use_number, None))
        for number, attempt in enumerate(use.attempts, 1):
            place |= dict.fromkeys(attempt.ranks.values(), (use_number, number))
    schema = pa.schema(
        {"rank": pa.int64(), "name": pa.string(), "step": pa.int64(), "start_ns": pa.int64()}
        | {"duration_ns": pa.int64(), "status": pa.string(), "process": pa.string()}
        | {"use": pa.int64(), "attempt": pa.int64()}
    )
    with whole_or_nothing(output) as file, pq.ParquetWriter(file, schema) as writer:
        for process in processes:
            rows, names = span_rows(run_path, process)
            rows = rows[np.argsort(rows["start_ns"], kind="stable")]
            columns = {
                "name": pa.array(names).take(rows["name"]),
                "step": pa.array(rows["step"], mask=rows["step"] < 0),
                "start_ns": rows["start_ns"],
                "duration_ns": rows["duration_ns"],
                "status": pa.array(STATUS_NAMES).take(rows["status"]),
            }
            same = process.rank, process.facts["process"], *place[process]
            for key, value in zip(("rank", "process", "use", "attempt"), same, strict=True):
                columns[key] = pa.repeat(pa.scalar(value, schema.field(key).type), len(rows))
            writer.write_table(pa.Table.from_pydict(columns, schema))
            advance(process.facts["events"])
