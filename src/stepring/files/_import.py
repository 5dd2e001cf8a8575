"""Makes a run directory out of event lines, DFTracer traces or Flight Recorder dumps."""

import contextlib
import json
import marshal
import os
import re
import sqlite3
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from stepring import _core
from stepring._atomic import new_directory
from stepring._ids import stream_prefix
from stepring.files._dates import doubt_about
from stepring.files._event_lines import Record, read_record
from stepring.files._json_lines import BadLine, read_lines
from stepring.files._sample_lines import with_definitions
from stepring.files._sorter import explaining_sort_errors
from stepring.files._trace_import import NO_BOUND, YEAR_NS, TraceImport
from stepring.files.dumps import dumps_among, import_dumps
from stepring.model import DEFINITION, samples_path, stored_about
from stepring.run import IMPORT_COUNTS, IMPORT_NOTES

_SUFFIXES = (".pfw", ".pfw.gz", ".jsonl", ".jsonl.gz")
_MOST_JUNK = 200_000  # lines before a file's first event

_Key = tuple[str | None, int | None, bool]  # a process, a rank, and whether they are samples


@dataclass
class _Source:
    """The lines of one process or, where they name none, of one rank. Samples are apart."""

    number: int
    name: str | None
    samples: bool
    exports: int = 0  # how many times a description that stepring wrote came up
    has_span_ids: bool = False
    latest_ns: int = 0
    about: dict[str, str] = field(default_factory=dict)


def list_files(paths: Sequence[str]) -> list[str]:
    """`paths`, with each directory replaced by the traces and event lines in it, or its dumps."""
    files = []
    for path in paths:
        if not os.path.exists(path):
            raise FileNotFoundError(f"{path} is not a file or a directory")
        if not os.path.isdir(path):
            files.append(path)
            continue
        names = (name for name in sorted(os.listdir(path)) if not name.startswith("."))
        every = [os.path.join(path, name) for name in names]
        inside = [each for each in every if each.lower().endswith(_SUFFIXES)] or dumps_among(every)
        if not inside:
            raise FileNotFoundError(
                f"{path} has no file that ends in {', '.join(_SUFFIXES)},"
                " and no Flight Recorder dump"
            )
        files += inside
    return files


def import_run(
    paths: Sequence[str],
    output: str,
    warn: Callable[[str], None],
    advance: Callable[[int], None],
) -> Counter[str]:
    """Count `events`, `samples`, and the flaws.

    Those are `doubled`, `out_of_order`, `bad_records`, `other_lines`, `cut_off`, `misdated` and
    `no_fetches`.
    `warn` gets each bad line's place and cause, and `advance` the bytes read so far.
    """
    with new_directory(output) as scratch, explaining_sort_errors():
        counts: Counter[str] = Counter()
        dumps = dumps_among([path for path in paths if not path.lower().endswith(_SUFFIXES)])
        if dumps and len(dumps) < len(paths):
            raise ValueError("import Flight Recorder dumps by themselves, with no other files")
        (import_dumps if dumps else _import_lines)(paths, scratch, counts, warn, advance)
        with open(os.path.join(scratch, IMPORT_NOTES), "w", encoding="utf-8") as notes:
            json.dump({k: counts[k] for k in IMPORT_COUNTS}, notes)
    return counts


def _import_lines(
    paths: Sequence[str],
    scratch: str,
    counts: Counter[str],
    warn: Callable[[str], None],
    advance: Callable[[int], None],
) -> None:
    # Lines may come in any order, and there may be more of them than memory holds.
    with (
        contextlib.closing(sqlite3.connect("")) as sorter,
        contextlib.closing(TraceImport(counts, warn)) as traces,
    ):
        sorter.execute("create table lines (source, time_ns, record, place)")
        sources: dict[_Key, _Source] = {}
        records = _records(paths, traces, counts, warn, advance)
        sorter.executemany("insert into lines values (?,?,?,?)", _rows(records, sources, counts))
        traces.write(scratch)
        if sources:
            _leave_out_misdated(sorter, counts, warn)
            ends = sorter.execute("select min(time_ns), max(time_ns) from lines").fetchone()
            if doubt := doubt_about("time_ns", "nanoseconds", *ends):
                counts["misdated"] += 1
                warn(doubt)
        sorter.execute("create index in_order on lines (source, time_ns)")
        query = "select record from lines where source = ? order by time_ns, rowid"
        for source in sources.values():
            rows = sorter.execute(query, (source.number,))
            in_order = (Record(*marshal.loads(row)) for (row,) in rows)
            kept = _distinct(in_order, source, counts)
            _write(scratch, source, with_definitions(kept) if source.samples else kept)
    if not counts["events"]:
        raise ValueError(
            'no event was found: an event line needs "time_ns" and "event",'
            ' and a DFTracer line "ph", "name", "pid", "ts" and "dur".'
            " Each is on a line of its own, as jq -c '.[]' writes those of a JSON array"
        )


def _records(
    paths: Sequence[str],
    traces: TraceImport,
    counts: Counter[str],
    warn: Callable[[str], None],
    advance: Callable[[int], None],
) -> Iterator[tuple[str, Record]]:
    """The event lines. Those of traces go to `traces`."""
    before = 0
    for path in paths:
        traces.begin_file(path)
        has_event, others = False, counts["other_lines"]
        with open(path, "rb") as file:

            def tell(before: int = before) -> None:
                advance(before + file.tell() if file.seekable() else before)

            for number, line in read_lines(file, tell):
                try:
                    if line in ("[", "]"):
                        traces.bracket(closing=line == "]")
                    elif isinstance(line, dict) and "ph" in line and "time_ns" not in line:
                        traces.add(line)
                    elif isinstance(line, dict):
                        yield f"{ascii(path)[1:-1]}:{number}", read_record(line)
                except (ValueError, RecursionError) as error:
                    line = BadLine(str(error), True)
                if isinstance(line, BadLine):
                    counts["bad_records" if line.was_event else "other_lines"] += 1
                    warn(f"{path}:{number}: {line.cause}")
                elif isinstance(line, dict):
                    has_event = True
                if number > _MOST_JUNK and not has_event:
                    raise ValueError(
                        f"{path} has no event in its first {_MOST_JUNK:,} lines."
                        " If it is a log with events in it, pick them out with grep '^{'"
                    )
        if not has_event and counts["other_lines"] > others:  # perhaps what is left of a rank's
            counts["bad_records"] += 1
            warn(f"{path} has no event. Is it the right file?")
        before += os.path.getsize(path)


def _rows(
    records: Iterable[tuple[str, Record]],
    sources: dict[_Key, _Source],
    counts: Counter[str],
) -> Iterator[tuple[int, int, bytes, str]]:
    """The table's row for each record, whose source is added to `sources` if it is new."""
    for place, record in records:
        # Our own names of processes are unique, and such a process's rank may have been corrected.
        exported = record.process is not None and bool(record.state) and bool(record.about)
        named = (record.process, None, record.sample)
        ours = record.process is not None and (exported or named in sources)
        key = named if ours else (record.process, record.rank, record.sample)
        if key not in sources:
            sources[key] = _Source(len(sources), record.process, record.sample)
        source = sources[key]
        source.exports += exported
        source.has_span_ids |= record.span_id != 0
        source.about |= record.about
        counts["out_of_order"] += not ours and record.time_ns < source.latest_ns
        source.latest_ns = record.time_ns
        yield source.number, record.time_ns, marshal.dumps(tuple(record)), place


def _leave_out_misdated(
    sorter: sqlite3.Connection, counts: Counter[str], warn: Callable[[str], None]
) -> None:
    """One time in the wrong unit would add decades to the job."""
    (least, most, rows) = sorter.execute(
        "select min(time_ns), max(time_ns), count(*) from lines"
    ).fetchone()
    if most - least <= YEAR_NS:
        return
    query = "select time_ns from lines order by time_ns limit 1 offset ?"
    (median,) = sorter.execute(query, (rows // 2,)).fetchone()
    far = ("from lines where abs(time_ns - ?) > ?", (median, YEAR_NS))
    for (place,) in sorter.execute(f"select place {far[0]}", far[1]):
        counts["bad_records"] += 1
        warn(f'{place}: "time_ns" is over a year from the other lines. Is it in nanoseconds?')
    sorter.execute(f"delete {far[0]}", far[1])


def _distinct(records: Iterable[Record], source: _Source, counts: Counter[str]) -> Iterator[Record]:
    seen: set[str] = set()
    now = None
    for record in records:
        if record.time_ns != now:
            now, seen = record.time_ns, set()
        # A recorder can truly give one single event twice in a tick of its clock.
        may_repeat = source.exports == 1 and record.span_id == 0
        if (text := repr(record)) in seen and not may_repeat:
            counts["doubled"] += 1
        else:
            seen.add(text)
            counts["samples" if source.samples else "events"] += 1
            yield record


def _write(run_path: str, source: _Source, records: Iterable[Record]) -> None:
    appender: _core.Appender | None = None
    for index, record in enumerate(records):
        if appender is None or (source.name is None and record.event == "PROCESS_START"):
            if appender is not None:
                appender.commit()
            appender = _begin_stream(run_path, source, record, index)
        appender.describe(rank=record.rank)
        if state := record.state:
            child, given = bool(state.get("child")), bool(state.get("steps_given"))
            appender.describe(child=child, steps_given=given, losses=state)
        elif not source.exports and record.event == "BATCH_START" and record.step is not None:
            appender.describe(steps_given=True)
        appender.skip_to(appender.cursor + record.missing_before)
        # With neither threads nor ids, the order of the lines is all that shows their nesting.
        track = record.track or (0 if source.has_span_ids or source.samples else 1)
        time_ns, event, _, _, step, span_id, _, status, attributes, *_ = record
        sample = source.samples and event != DEFINITION
        appender.add(time_ns, event, step, attributes, track, span_id, status, sample)
    if appender is not None:
        appender.commit()


def _begin_stream(run_path: str, source: _Source, first: Record, index: int) -> _core.Appender:
    stream = f"{source.number:08x}{index:012x}"
    if source.name is not None and re.fullmatch(r"[0-9a-f]{20}", source.name):
        # Our own prefix ties a process to its flusher's samples, whatever its host is called.
        stream = f"{stream_prefix(source.name)}f{source.number:011x}"
    about = source.about | first.about | {".imported": ""}
    about["service.instance.id"] = ascii(source.name or stream)[1:-1]
    if source.samples:
        run_path, about = samples_path(run_path), stored_about(about)
    return _core.Appender(run_path, stream, about, NO_BOUND)
