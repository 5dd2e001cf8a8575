"""`stepring compare`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from stepring._words import plain
from stepring.cli._arguments import RulesOption, WindowOption


def percentage(text: str) -> float:
    return float(text.strip().removesuffix("%"))


def compare(
    a: Annotated[Path, typer.Argument(help="The run to compare against.", show_default=False)],
    b: Annotated[Path, typer.Argument(help="The run to judge.", show_default=False)],
    fail_over: Annotated[
        float | None,
        typer.Option(
            parser=percentage,
            metavar="PERCENT",
            help="Exit 1 if B's mean step takes more than this much longer than A's.",
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print it as JSON.")] = False,
    rules: RulesOption = None,
    window: WindowOption = None,
) -> None:
    """Say what changed from run A to run B. Exits 2 if they cannot be judged."""
    from rich.console import Console

    from stepring.cli._progress import reading_bar
    from stepring.live import follow
    from stepring.model.report import to_json
    from stepring.report import compare_runs
    from stepring.views import render_comparison

    try:
        with reading_bar():
            run_a, run_b = (follow(path, rules=rules, window=window) for path in (a, b))
            comparison = compare_runs(run_a, run_b, fail_over)
    except (ValueError, OSError) as error:
        print(f"stepring: {plain(error)}", file=sys.stderr)
        raise typer.Exit(2) from None
    if as_json:
        print(json.dumps(to_json(comparison), indent=2))
    else:
        Console(highlight=False).print(render_comparison(comparison))
    if comparison.passed is False:
        raise typer.Exit(1)
