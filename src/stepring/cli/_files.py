"""`stepring export --format` and `stepring import`."""

import os
import shlex
import sys
from pathlib import Path

from stepring._words import counted, plain
from stepring.analysis._run import open_run
from stepring.cli._progress import progress_bar
from stepring.files._export import write_lines, write_parquet
from stepring.files._import import import_run, list_files

_WRITERS = {"jsonl": write_lines, "parquet": write_parquet}
_MOST_COMPLAINTS = 50
_FLAWS = {
    "bad_records": "bad records left out",
    "other_lines": "lines that are not events",
    "doubled": "doubled events left out",
    "out_of_order": "put in order",
    "cut_off": "cut off",
}


def export_file(path: Path | None, form: str | None, output: str) -> None:
    form = (form or os.path.splitext(output)[1].lstrip(".")).lower()
    if form not in _WRITERS:
        raise ValueError(f"--format must be {' or '.join(_WRITERS)}")
    run = open_run(path)
    processes = run._processes()
    with progress_bar() as bar:
        task = bar.add_task("Writing", total=sum(each.facts["events"] for each in processes))
        _WRITERS[form](run.path, processes, output, lambda events: bar.advance(task, events))


def import_files(paths: list[str], output: str) -> None:
    complaints = 0

    def complain(message: str) -> None:
        nonlocal complaints
        if (complaints := complaints + 1) <= _MOST_COMPLAINTS:
            print(plain(message), file=sys.stderr)

    paths = list_files(paths)
    with progress_bar() as bar:
        size = sum(os.path.getsize(path) for path in paths if os.path.isfile(path))
        task = bar.add_task("Reading", total=size)
        counts = import_run(paths, output, complain, lambda n: bar.update(task, completed=n))
    flaws = "".join(f"; {counts[key]:,} {words}" for key, words in _FLAWS.items() if counts[key])
    imported = counted(counts["events"], "event")
    print(plain(f"Imported {imported}{flaws}. Next: stepring report {shlex.quote(output)}"))
