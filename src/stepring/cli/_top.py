"""`stepring top`."""

from typing import Annotated

import typer

from stepring.cli._arguments import RulesOption, RunArgument, WindowOption


def top(
    run: RunArgument = None,
    once: Annotated[bool, typer.Option("--once", help="Print one frame, and exit.")] = False,
    interval: Annotated[
        float, typer.Option(min=0.1, max=3600, metavar="SECONDS", help="The time between frames.")
    ] = 1.0,
    ranks: Annotated[
        str | None, typer.Option(metavar="0-7,12", help="Show only these ranks.")
    ] = None,
    rules: RulesOption = None,
    window: WindowOption = None,
) -> None:
    """Watch a running job: a row a rank, with goodput and findings."""
    from stepring.cli._progress import reading_bar
    from stepring.views import watch

    watch(
        run, rules=rules, window=window, ranks=ranks, interval=interval, once=once, bar=reading_bar
    )
