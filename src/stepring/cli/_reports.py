"""`stepring report` and `stepring compare`."""

import sys
from pathlib import Path

from rich.console import Console

from stepring._words import plain
from stepring.cli._json_text import json_text
from stepring.cli._memory import few_collections
from stepring.cli._progress import reading_bar
from stepring.live import follow
from stepring.model.report import to_json
from stepring.report import compare_runs
from stepring.views import render_comparison, render_report


@few_collections()
def print_report(
    path: Path | None,
    use: int | None = None,
    rules: Path | None = None,
    window: str | None = None,
    *,
    as_json: bool = False,
    html: Path | None = None,
) -> None:
    run = follow(path, use=use, rules=rules, window=window)
    with reading_bar():
        if html is None:
            report = run.report()
        else:
            from stepring.views.html import write_html

            report = write_html(run, html)
    if as_json:
        print(json_text(to_json(report)))
    else:
        Console(highlight=False).print(render_report(report))
        if html is not None:
            print(plain(f"The page is in {html}."))


@few_collections()
def print_comparison(
    a: Path, b: Path, fail_over: float | None, rules: Path | None, window: str | None, as_json: bool
) -> int:
    """Returns the exit status."""
    try:
        with reading_bar():
            run_a, run_b = (follow(path, rules=rules, window=window) for path in (a, b))
            comparison = compare_runs(run_a, run_b, fail_over)
    except (ValueError, OSError) as error:
        print(f"stepring: {plain(error)}", file=sys.stderr)
        return 2
    if as_json:
        print(json_text(to_json(comparison)))
    else:
        Console(highlight=False).print(render_comparison(comparison))
    return int(comparison.passed is False)
