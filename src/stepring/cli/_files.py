"""`stepring export --format` and `stepring import`."""

import functools
import os
import shlex
import sys
from pathlib import Path

from stepring._words import counted, plain
from stepring.cli._folded import tell_of_folded
from stepring.cli._progress import progress_bar, reading_bar
from stepring.files import (
    import_run,
    list_files,
    write_dftracer,
    write_lines,
    write_parquet,
    write_perfetto,
)
from stepring.live import follow
from stepring.run import split_uses

_WRITERS = {"parquet": write_parquet, "dftracer": write_dftracer}
_FORMATS = ("jsonl", "parquet", "perfetto", "dftracer")
_SUFFIXES = {"pftrace": "perfetto", "perfetto-trace": "perfetto"}
_MOST_WARNINGS = 50
_FLAWS = {
    "bad_records": "bad records left out",
    "other_lines": "lines that are not events",
    "doubled": "doubled events left out",
    "out_of_order": "put in order",
    "cut_off": "cut off",
}


def export_file(
    path: Path | None, form: str | None, output: str, samples: bool | None = None
) -> None:
    if form is None and output == "-":
        form = "jsonl"
    elif form is None and output.endswith("/"):
        form = "dftracer"  # the one that makes a directory
    form = (form or os.path.splitext(output)[1].lstrip(".")).lower()
    form = _SUFFIXES.get(form, form)
    if form not in _FORMATS:
        raise ValueError(f"--format must be one of {', '.join(_FORMATS)}")
    if samples is not None and form != "jsonl":
        raise ValueError("--samples and --no-samples are for event lines and --otlp")
    run = follow(path)
    with reading_bar():
        processes = run.read().processes
        report = run.report() if form == "perfetto" else None
    with progress_bar() as bar:
        task = bar.add_task("Writing", total=sum(each.facts["events"] for each in processes))
        advance = functools.partial(bar.advance, task)
        if report is not None:
            write_perfetto(run.path, processes, report, output, advance)
        elif form == "jsonl":
            write_lines(run.path, processes, output, advance, samples=samples is not False)
        else:
            _WRITERS[form](run.path, processes, output, advance)
    latest_use_only = form in ("perfetto", "dftracer")
    tell_of_folded(split_uses(processes)[-1].processes if latest_use_only else processes)


def import_files(paths: list[str], output: str) -> None:
    warnings = 0

    def warn(message: str) -> None:
        nonlocal warnings
        if (warnings := warnings + 1) <= _MOST_WARNINGS:
            print(plain(message), file=sys.stderr)

    paths = list_files(paths)
    with progress_bar() as bar:
        size = sum(os.path.getsize(path) for path in paths if os.path.isfile(path))
        task = bar.add_task("Reading", total=size)
        counts = import_run(paths, output, warn, lambda n: bar.update(task, completed=n))
    flaws = "".join(f"; {counts[key]:,} {words}" for key, words in _FLAWS.items() if counts[key])
    imported = counted(counts["events"], "event")
    if counts["samples"]:
        imported += f" and {counted(counts['samples'], 'line')} of samples"
    print(plain(f"Imported {imported}{flaws}. Next: stepring report {shlex.quote(output)}"))
