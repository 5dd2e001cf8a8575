"""The commands. Each parses its arguments and calls one library function."""

import contextlib
import io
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
from stepring.cli._serve import serve
from stepring.cli._signals import unwinding_on_signals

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
    from stepring.cli._reports import print_report

    print_report(run, use, rules, window, as_json=as_json, html=html)


@app.command()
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


def _percentage(text: str) -> float:
    return float(text.strip().removesuffix("%"))


@app.command()
def compare(
    a: Annotated[Path, typer.Argument(help="The run to compare against.", show_default=False)],
    b: Annotated[Path, typer.Argument(help="The run to judge.", show_default=False)],
    fail_over: Annotated[
        float | None,
        typer.Option(
            parser=_percentage,
            metavar="PERCENT",
            help="Exit 1 if B's mean step takes more than this much longer than A's.",
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print it as JSON.")] = False,
    rules: RulesOption = None,
    window: WindowOption = None,
) -> None:
    """Say what changed from run A to run B. Exits 2 if they cannot be judged."""
    from stepring.cli._reports import print_comparison

    if status := print_comparison(a, b, fail_over, rules, window, as_json):
        raise typer.Exit(status)


@app.command()
def runs(
    directory: Annotated[
        Path | None,
        typer.Argument(metavar="[DIR]", help="A folder of runs.", show_default="the `dir` option"),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print it as JSON.")] = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write it as one offline page.")
    ] = None,
    rules: RulesOption = None,
    window: WindowOption = None,
) -> None:
    """List the runs in a folder, and the hosts that keep failing or straggling."""
    from stepring.cli._runs import print_runs

    print_runs(directory, rules, window, as_json=as_json, html=html)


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
    """Make a run out of event lines, DFTracer traces or Flight Recorder dumps."""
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

    run_demo()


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
