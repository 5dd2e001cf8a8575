"""Makes a run directory out of event lines, DFTracer traces or Flight Recorder dumps."""

import json
import os
from collections import Counter
from collections.abc import Callable, Sequence

from stepring._atomic import new_directory
from stepring.files._event_lines import EventImport
from stepring.files._json_lines import BadLine, read_lines
from stepring.files._trace_import import TraceImport
from stepring.files.dumps import dumps_among, import_dumps
from stepring.run import IMPORT_COUNTS, IMPORT_NOTES

_SUFFIXES = (".pfw", ".pfw.gz", ".jsonl", ".jsonl.gz")
_MOST_JUNK = 200_000  # lines before a file's first event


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
    with new_directory(output) as scratch:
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
    events, traces = EventImport(counts, warn), TraceImport(counts, warn)
    done = 0
    for path in paths:
        _read_file(path, events, traces, counts, warn, advance, done)
        done += os.path.getsize(path)
    traces.write(scratch)
    events.write(scratch)
    if not counts["events"]:
        raise ValueError(
            'no event was found: an event line needs "time_ns" and "event",'
            ' and a DFTracer line "ph", "name", "pid", "ts" and "dur".'
            " Each is on a line of its own, as jq -c '.[]' writes those of a JSON array"
        )


def _read_file(
    path: str,
    events: EventImport,
    traces: TraceImport,
    counts: Counter[str],
    warn: Callable[[str], None],
    advance: Callable[[int], None],
    bytes_before: int,
) -> None:
    events.begin_file(path)
    traces.begin_file(path)
    others = counts["other_lines"]
    latest: EventImport | TraceImport | None = None  # to have had an event, and so likely the next

    def take(block: bytes, at: int, number: int) -> tuple[int, int]:
        return (at, number) if latest is None else latest.take(block, at, number)

    def tell() -> None:
        advance(bytes_before + file.tell() if file.seekable() else bytes_before)

    with open(path, "rb") as file:
        for number, line in read_lines(file, take, tell):
            try:
                if line in ("[", "]"):
                    traces.bracket(closing=line == "]")
                elif isinstance(line, dict) and "ph" in line and "time_ns" not in line:
                    traces.add(line)
                    latest = traces
                elif isinstance(line, dict):
                    events.add(line, number)
                    latest = events
            except (ValueError, RecursionError) as error:
                line = BadLine(str(error), True)
            if isinstance(line, BadLine):
                counts["bad_records" if line.was_event else "other_lines"] += 1
                warn(f"{path}:{number}: {line.cause}")
            if number > _MOST_JUNK and latest is None:
                raise ValueError(
                    f"{path} has no event in its first {_MOST_JUNK:,} lines."
                    " If it is a log with events in it, pick them out with grep '^{'"
                )
    if latest is None and counts["other_lines"] > others:  # perhaps what is left of a rank's
        counts["bad_records"] += 1
        warn(f"{path} has no event. Is it the right file?")
