"""The suspects, a table of hosts and a table of runs."""

import base64
import hashlib
import os
from collections.abc import Iterable, Sequence
from importlib.resources import files
from xml.etree.ElementTree import Element, tostring

from stepring._atomic import whole_or_nothing
from stepring._version import VERSION
from stepring._words import duration, percent, rate
from stepring.fleet import Fleet, HostRow, RunRow
from stepring.views import began, fleet_headline, no_suspicion, run_remark, suspicion
from stepring.views.html._markup import Child, cut, sentence, tag

_MOST_ROWS = 4000  # of each table

Cell = tuple[Child, float | None] | str | Element  # a number has its value, to be sorted by


def write_fleet_html(fleet: Fleet, path: str | os.PathLike[str]) -> None:
    if os.path.isdir(path):
        raise IsADirectoryError(f"cannot write {path}: it is a directory. Give a file's name.")
    with whole_or_nothing(os.fspath(path)) as file:
        file.write(_render(fleet).encode())


def _render(fleet: Fleet) -> str:
    style, script = (
        _shipped("colours.css") + _shipped("fleet/fleet.css"),
        _shipped("fleet/fleet.js"),
    )
    policy = (
        f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)};"
        " img-src data:; base-uri 'none'; form-action 'none'"
    )
    title = f"Runs in {cut(os.path.basename(fleet.directory))}"
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{title} · stepring"),
        tag("link", rel="icon", href="data:,"),
        tag("style", style),
    )
    body = tag(
        "body",
        tag("header", tag("h1", title)),
        tag("main", _verdict(fleet), _hosts(fleet.hosts), _runs(fleet.runs)),
        tag("footer", f"{sentence(fleet.directory)} · stepring {VERSION}"),
        tag("script", script),
    )
    return "<!doctype html>\n" + tostring(tag("html", head, body, lang="en"), "unicode", "html")


def _verdict(fleet: Fleet) -> Element:
    said = [tag("p.bad", suspicion(host)) for host in fleet.hosts[:20] if host.suspect]
    calm = tag("p", no_suspicion(fleet)) if fleet.hosts else None
    return tag("section", tag("h2", sentence(fleet_headline(fleet))), said or calm, id="verdict")


def _hosts(hosts: Sequence[HostRow]) -> Element | None:
    headings = ("Host", "#Runs", "#Failed in", "#Straggled in", "#Cost", "#Used for", "#Exceptions")
    rows = (
        (
            tag("span", cut(host.host), (" ", _pill("suspect")) if host.suspect else None),
            *map(_count, (host.runs, host.fault_runs, host.straggler_runs)),
            *map(_time, (host.fault_s + host.straggler_s, host.used_s)),
            _count(host.exceptions),
            ", ".join(map(cut, host.evidence[:2])),
        )
        for host in hosts[:_MOST_ROWS]
    )
    about = "Worst first. Exceptions are the program's own, and do not count against a host."
    return _table("Hosts", about, (*headings, "Latest trouble"), rows, len(hosts))


def _runs(runs: Sequence[RunRow]) -> Element | None:
    shown = runs[: -_MOST_ROWS - 1 : -1]
    rates = {
        heading: field
        for heading, field in (("#Samples/s", "samples_per_s"), ("#Tokens/s", "tokens_per_s"))
        if any(getattr(run, field) for run in shown)
    }
    headings = ("Run", "State", "#Net goodput", "#Wall time", "#Ranks", "#Faults", *rates)
    rows = (
        (
            cut(run.run if run.path == "." else run.path) + f" (use {run.use})" * (run.uses > 1),
            _pill(run.state),
            ("-" if run.net_goodput is None else percent(run.net_goodput), run.net_goodput),
            _time(run.wall_s),
            *(_count(each if run.attempts else None) for each in (run.ranks, run.faults)),
            *(_rate(getattr(run, field)) for field in rates.values()),
            began(run),
            tag("span.bad", sentence(run_remark(run))) if run.damage else cut(run_remark(run)),
            cut(" ".join(run.hosts[:20]), 200),
        )
        for run in shown
    )
    headings += "Began (UTC)", "Largest loss", "Hosts"
    return _table("Runs", "Latest first.", headings, rows, len(runs))


def _pill(word: str) -> Element:
    return tag(f"span.pill.{word}", word)


def _count(number: int | None) -> Cell:
    return "-" if number is None else f"{number:,}", number


def _time(seconds: float | None) -> Cell:
    return duration(seconds), seconds


def _rate(per_s: float | None) -> Cell:
    return "-" if per_s is None else rate(per_s), per_s


def _table(
    title: str, about: str, headings: Sequence[str], rows: Iterable[Sequence[Cell]], count: int
) -> Element | None:
    """A heading that begins with # is of numbers."""

    def cell(each: Cell) -> Element:
        if not isinstance(each, tuple):
            return tag("td", each)
        return tag("td.n", each[0], data_v="" if each[1] is None else f"{each[1]:.7g}")

    if not count:
        return None
    if count > _MOST_ROWS:
        about += f" These are {_MOST_ROWS:,} of {count:,}; stepring runs --json has them all."
    head = (tag("th" + ".n" * (h[0] == "#"), h.lstrip("#"), scope="col") for h in headings)
    body = (tag("tr", map(cell, row)) for row in rows)
    table = tag("table", tag("thead", tag("tr", head)), tag("tbody", body))
    return tag(
        "section",
        tag("div.bar", tag("h2", title), tag("p", about)),
        tag("div.scroll", table, tabindex=0, role="group", aria_label=f"Table of {title.lower()}"),
        id=title.lower(),
    )


def _shipped(name: str) -> str:
    return files("stepring.views.html").joinpath(name).read_text("utf-8")


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
