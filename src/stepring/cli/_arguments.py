"""Arguments that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

RunArgument = Annotated[
    Path | None,
    typer.Argument(metavar="[RUN]", help="A run directory.", show_default="the latest"),
]
RulesOption = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="YAML rules to add to, or replace, the built-in ones."),
]
WindowOption = Annotated[
    str | None,
    typer.Option(metavar="STEPS|epoch", help="How much to analyse at a time.", show_default="auto"),
]
