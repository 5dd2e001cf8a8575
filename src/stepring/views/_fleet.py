"""A folder of runs, for a terminal, and the words that its page shares."""

import time
from collections.abc import Iterator, Sequence

from rich.cells import cell_len, set_cell_size
from rich.console import Group, RenderableType
from rich.segment import Segment, Segments
from rich.style import Style
from rich.text import Text

from stepring._words import counted, duration, percent, plain
from stepring.fleet import DAMAGED, Fleet, HostRow, RunRow
from stepring.model import SECOND
from stepring.model.report import loss_words
from stepring.views._styles import styled_state

_LONGEST_NAME = 48
_MOST_HOSTS = 10  # beyond the suspects
_NOTABLE_SHARE = 0.01


def fleet_headline(fleet: Fleet) -> str:
    if not fleet.runs:
        return f"There is no run in {plain(fleet.directory)}."
    said = counted(len(fleet.runs), "run")
    said += f" on {counted(len(fleet.hosts), 'host')}" if fleet.hosts else ""
    for count, what in (
        (sum(run.state == "running" for run in fleet.runs), "running"),
        (sum(run.state == "failed" for run in fleet.runs), "failed"),
        (sum(run.damage is not None for run in fleet.runs), DAMAGED),
    ):
        said += f", {count:,} {what}" if count else ""
    if (share := fleet.net_goodput) is None:
        return f"{said}."
    return f"{said}. {percent(share)} of their ranks' time became training."


def suspicion(host: HostRow) -> str:
    """Why a host is a suspect."""
    said = [
        f"{did} in {bad:,} of its {host.runs:,} runs (expected: {round(expected, 1):g})"
        for did, bad, expected in (
            ("straggled", host.straggler_runs, host.expected_straggler_runs),
            ("failed", host.fault_runs, host.expected_fault_runs),
        )
        if expected is not None and bad > expected
    ]
    cost = duration(host.fault_s + host.straggler_s)
    return f"{_short(host.host)} {' and '.join(said)}, which cost {cost}."


def no_suspicion(fleet: Fleet) -> str:
    if not any(host.faults or host.straggler_runs for host in fleet.hosts):
        return "No host has failed or straggled."
    if len(fleet.hosts) == 1:
        return "There is no other host to compare this one with."
    return "No host has failed or straggled more often than chance explains."


def run_label(run: RunRow) -> str:
    name = _short(run.run if run.path == "." else run.path)
    return f"{name} (use {run.use})" if run.uses > 1 else name


def began(run: RunRow) -> str:
    if run.start_ns is None:
        return "-"
    return time.strftime("%Y-%m-%d %H:%M", time.gmtime(run.start_ns // SECOND))


def run_remark(run: RunRow) -> str:
    """What is wrong with its record, or else its largest loss."""
    if run.damage is not None:
        return plain(run.damage if run.state == DAMAGED else f"{DAMAGED}: {run.damage}")
    key = max(run.loss_s, key=run.loss_s.__getitem__, default=None)
    if key is None or not run.wall_s or run.loss_s[key] < _NOTABLE_SHARE * run.wall_s:
        return ""
    return f"{percent(run.loss_s[key] / run.wall_s)} {plain(loss_words(key))}"


def render_fleet(fleet: Fleet) -> RenderableType:
    """The latest runs and the hosts come last, where they stay in view."""
    parts: list[RenderableType] = [_runs(fleet.runs)] if fleet.runs else []
    parts.append(Text(fleet_headline(fleet), "bold"))
    suspects = [host for host in fleet.hosts if host.suspect]
    troubled = [host for host in fleet.hosts if host.faults or host.straggler_runs]
    if shown := troubled[: len(suspects) + _MOST_HOSTS]:
        parts += "", _hosts(shown)
    if len(shown) < len(troubled):
        parts.append(Text(f"--json has {counted(len(troubled) - len(shown), 'more host')}.", "dim"))
    parts += (Text(suspicion(host), "bold red") for host in suspects)
    if fleet.hosts and not suspects:
        parts.append(Text(no_suspicion(fleet)))
    return Group(*parts)


def _runs(runs: Sequence[RunRow]) -> Segments:
    styles = {
        state: Style.parse(str(styled_state(state).style)) for state in {r.state for r in runs}
    }
    rows = [
        (
            *(run_label(run), run.state, began(run), duration(run.wall_s)),
            "-" if run.net_goodput is None else percent(run.net_goodput),
            *((f"{run.ranks:,}", f"{run.faults:,}") if run.attempts else ("-", "-")),
            run_remark(run),
        )
        for run in runs
    ]
    headings = "run", "state", "began (UTC)", "wall", "net goodput", "ranks", "faults"
    looks = [styles[run.state] for run in runs]
    return Segments(_table((*headings, "largest loss"), "<<<>>>><", rows, looks))


def _hosts(hosts: Sequence[HostRow]) -> Segments:
    rows = [
        (
            *(_short(host.host), "suspect" if host.suspect else "", f"{host.runs:,}"),
            *(f"{host.fault_runs:,}", f"{host.straggler_runs:,}"),
            duration(host.fault_s + host.straggler_s),
            _short(host.evidence[0]),
        )
        for host in hosts
    ]
    headings = "host", "", "runs", "failed in", "straggled in", "cost", "latest"
    return Segments(_table(headings, "<<>>>><", rows, [Style(color="red", bold=True)] * len(rows)))


def _table(
    headings: Sequence[str], sides: str, rows: Sequence[Sequence[str]], looks: Sequence[Style]
) -> Iterator[Segment]:
    """`looks` are for the second column. Rich's own table takes a second for a thousand rows."""
    columns = list(zip(headings, *rows, strict=True))
    width = max(map(cell_len, columns[0]))
    names = [set_cell_size(name, width) for name in columns[0]]
    fields = [
        f"  {{:{side}{max(map(len, column))}}}"
        for side, column in zip(sides[1:], columns[1:], strict=True)
    ]
    second, rest = fields[0].format, "".join(fields[1:]).format
    yield Segment(names[0] + (second(headings[1]) + rest(*headings[2:])).rstrip(), Style(dim=True))
    for name, row, look in zip(names[1:], rows, looks, strict=True):
        yield Segment(f"\n{name}")
        yield Segment(second(row[1]), look)
        yield Segment(rest(*row[2:]).rstrip())
    yield Segment("\n\n")


def _short(name: str) -> str:
    """Without its middle: runs differ at the end, and folders and hosts at the start."""
    shown, half = name if name.isprintable() else plain(name), _LONGEST_NAME // 2 - 2
    return shown if len(shown) <= _LONGEST_NAME else f"{shown[:half]}...{shown[-half:]}"
