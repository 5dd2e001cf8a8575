"""The commands. Each parses its arguments and calls one library function."""

import contextlib
import io
import json
import resource
import sys
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from stepring._version import VERSION
from stepring._words import plain
from stepring.cli._arguments import RulesOption, RunArgument, WindowOption
from stepring.cli._cluster_config import cluster_config
from stepring.cli._compare import compare
from stepring.cli._serve import serve
from stepring.cli._signals import unwinding_on_signals
from stepring.cli._top import top

app = typer.Typer(
    help="A flight recorder for machine-learning training.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"stepring {VERSION}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


@app.command("run", context_settings={"allow_interspersed_args": False})
def run_command(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="What to run.")],
) -> None:
    """Record an unchanged training script, through any launcher, and print its report."""
    from stepring.cli._launch import launch

    launch(command)


@app.command()
def report(
    run: RunArgument = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print it as JSON.")] = False,
    use: Annotated[
        int | None, typer.Option(help="Which job, from 1, if the run's name was used again.")
    ] = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write it as one offline page.")
    ] = None,
    rules: RulesOption = None,
    window: WindowOption = None,
) -> None:
    """Say what happened in a run."""
    from stepring.cli._progress import reading_bar
    from stepring.live import follow
    from stepring.model.report import to_json
    from stepring.views import render_report

    opened = follow(run, use=use, rules=rules, window=window)
    with reading_bar():
        if html is None:
            content = opened.report()
        else:
            from stepring.views.html import write_html

            content = write_html(opened, html)
    if as_json:
        print(json.dumps(to_json(content), indent=2))
    else:
        Console(highlight=False).print(render_report(content))
        if html is not None:
            print(plain(f"The page is in {html}."))


app.command()(top)
app.command()(compare)


@app.command()
def export(
    run: RunArgument = None,
    form: Annotated[
        str | None,
        typer.Option(
            "--format", help="jsonl, parquet, perfetto or dftracer.", show_default="by the suffix"
        ),
    ] = None,
    output: Annotated[
        str | None,
        typer.Option("-o", "--output", help="The file or directory, or - for standard output."),
    ] = None,
    otlp: Annotated[
        str | None, typer.Option(metavar="ENDPOINT", help="Send it to this collector.")
    ] = None,
    protocol: Annotated[str | None, typer.Option(help="grpc or http/protobuf.")] = None,
    again: Annotated[
        bool, typer.Option("--again", help="Also send what the collector has already had.")
    ] = False,
    samples: Annotated[
        bool | None,
        typer.Option(
            help="Whether devices' samples go too.",
            show_default="in event lines, and to `stepring serve`",
        ),
    ] = None,
) -> None:
    """Write a run to a file, or send it to a collector."""
    if otlp is not None and output is None and form is None:
        from stepring.cli._send import send_with_progress

        send_with_progress(run, otlp, protocol, again, samples)
    elif output is not None and otlp is None:
        from stepring.cli._files import export_file

        export_file(run, form, output, samples)
    else:
        raise ValueError("give either --format FORMAT with -o PATH, or --otlp ENDPOINT")


@app.command("import")
def import_(
    paths: Annotated[list[str], typer.Argument(metavar="PATH...", help="Files or directories.")],
    output: Annotated[str, typer.Option("-o", "--output", help="The run directory to make.")],
) -> None:
    """Make a run out of event lines or DFTracer traces."""
    from stepring.cli._files import import_files

    import_files(paths, output)


app.command()(serve)
app.command()(cluster_config)


@app.command()
def doctor() -> None:
    """Check that recording and export will work here, and show the settings in force."""
    from stepring.cli._doctor import examine

    if not examine(Console(highlight=False)):
        raise typer.Exit(1)


@app.command()
def demo() -> None:
    """Record a small two-rank job that is slowed, killed and resumed, and print its report."""
    from stepring.cli._demo import run_demo

    console = Console(highlight=False, markup=False)
    path = run_demo(lambda line: console.print(line, style="dim"))
    console.print()
    report(Path(path))


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a name that the locale lacks
    with contextlib.ExitStack() as stack:
        if sys.argv[1:2] != ["run"]:  # which passes its limits and signals on to its command
            _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # a file for each live rank
            stack.enter_context(unwinding_on_signals())
        try:
            app(prog_name="stepring")
        except (ValueError, OSError, ImportError) as error:
            sys.exit(f"stepring: {plain(error)}")
