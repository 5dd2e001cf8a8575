"""The report, for a terminal."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import median
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from stepring.views._words import counted, duration, plain, ranges

_STATE_STYLES = {"finished": "green", "running": "cyan", "stopped": "yellow", "failed": "red"}
_KNOWN_SPANS = (
    *("TRAINING", "EPOCH", "DATA", "BATCH", "FORWARD", "BACKWARD", "OPTIMIZER"),
    *("VALIDATION", "CHECKPOINT", "CHECKPOINT_ASYNC"),
)
_MOST_RANKS_APART = 4
_MOST_NAMES = 25
_LOSSES = {
    "dropped": "dropped at a full ring",
    "damaged": "damaged stretches of a ring",
    "missing": "missing from a damaged or deleted journal",
    "trimmed": "removed to stay under max_journal_mb",
    "skipped_bytes": "unreadable bytes skipped",
    "bad_names": "bad names",
    "bad_steps": "bad steps",
    "bad_attributes": "attributes cut or left out",
    "excess_names": "past the limit on names",
    "unpaired": "ends with no start",
    "out_of_order": "out of order",
    "rejected": "records rejected in export",
}


def render_report(report: dict[str, Any]) -> RenderableType:
    parts = [*_heading(report), *_faults(report), *_spans(report), Text(), _record(report)]
    return Group(*parts)


def _table(*headings: str) -> Table:
    table = Table(box=None, header_style="dim", padding=(0, 0, 0, 2))
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="right" if index else "left", overflow="fold")
    return table


def _heading(report: dict[str, Any]) -> Iterator[Text]:
    state = report["state"]
    yield Text.assemble(
        (plain(report["run"]), "bold"),
        "  ",
        (state, f"bold {_STATE_STYLES.get(state, 'magenta')}"),
        f"  {counted(len(report['ranks']), 'rank')}, {counted(report['attempts'], 'attempt')}, ",
        duration(report["wall_s"]),
    )
    if report["uses"] > 1:
        yield Text(
            f"This name was used for {report['uses']} jobs, and this is number {report['use']}."
            f" See another with --use 1 to --use {report['uses']}.",
            "yellow",
        )


def _faults(report: dict[str, Any]) -> Iterator[Text]:
    if report["faults"]:
        yield Text("\nFaults", "bold")
    for fault in report["faults"]:
        what = {"killed": "was killed", "unknown": "died unseen"}.get(fault["kind"], "failed")
        line = f"  Attempt {fault['attempt']}: rank {fault['rank']}"
        line += f" on {fault['host']} {what}" if fault["host"] else f" {what}"
        if fault["step"] is not None:
            line += f" at step {fault['step']}"
        if fault["open_spans"]:
            line += ", in " + " > ".join(fault["open_spans"])
        if fault["victims"]:
            line += f". Taken down with it: rank {ranges(fault['victims'])}"
        yield Text(plain(line + "."))
        if (error := fault["exception"]) and error["type"]:
            yield Text(plain(f"    {error['type']}: {error['message']}"[:400]), "red")


def _spans(report: dict[str, Any]) -> Iterator[RenderableType]:
    by_name: dict[str, list[dict[str, Any]]] = defaultdict(list)
    for row in report["spans"]:
        by_name[row["name"]].append(row)
    if not by_name:
        return
    own = sorted(
        by_name.keys() - _KNOWN_SPANS, key=lambda n: (-sum(r["total_s"] for r in by_name[n]), n)
    )
    names = [name for name in _KNOWN_SPANS if name in by_name] + own

    table = _table("span", "rank", "count", "total", "p50", "p99", "not ok")
    for name in names[:_MOST_NAMES]:
        for index, (rank, row) in enumerate(_rows_to_show(by_name[name])):
            table.add_row(
                Text("" if index else plain(name)),
                rank,
                f"{row['count']:,}",
                *(duration(row[key]) for key in ("total_s", "p50_s", "p99_s")),
                ", ".join(f"{row[key]:,} {key}" for key in ("failed", "aborted") if row[key]),
            )
    yield Text("\nSpans", "bold")
    yield table
    if len(names) > _MOST_NAMES:
        yield Text(f"  and {counted(len(names) - _MOST_NAMES, 'more name')}: see --json", "dim")


def _rows_to_show(rows: list[dict[str, Any]]) -> list[tuple[str, dict[str, Any]]]:
    """Every rank if they are few; else the typical one and the one that took longest."""
    if len(rows) <= _MOST_RANKS_APART:
        return [(str(row["rank"]), row) for row in rows]
    middle = median(row["total_s"] for row in rows)
    typical = min(rows, key=lambda row: abs(row["total_s"] - middle))
    longest = max(rows, key=lambda row: row["total_s"])
    return [(f"median {typical['rank']}", typical), (f"most {longest['rank']}", longest)]


def _record(report: dict[str, Any]) -> Text:
    events = report["events"]
    losses = [f"{events[kind]:,} {words}" for kind, words in _LOSSES.items() if events[kind]]
    verdict = ("complete", "green") if report["complete"] else ("incomplete", "bold red")
    details = ", ".join([counted(events["recorded"], "event"), *(losses or ["none dropped"])])
    return Text.assemble("The record is ", verdict, f": {details}.")
