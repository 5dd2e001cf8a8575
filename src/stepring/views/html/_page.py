"""Puts the sections, styles and scripts into one file."""

import base64
import contextlib
import hashlib
import os
from collections.abc import Callable, Sequence
from importlib.resources import files
from xml.etree.ElementTree import tostring

from stepring._atomic import whole_or_nothing
from stepring.live import Follower
from stepring.model.report import Report
from stepring.report import Charts, StepLog
from stepring.run import Process, Samples
from stepring.views.html._data import PageData
from stepring.views.html._devices import device_charts, device_tables
from stepring.views.html._findings import findings
from stepring.views.html._layout import layout
from stepring.views.html._markup import Child, cut, tag
from stepring.views.html._steps import lateness, readings, step_time
from stepring.views.html._summary import heading, record, verdict
from stepring.views.html._tables import faults, ranks, spans
from stepring.views.html._timeline import timeline
from stepring.views.html._view import comparison, run_data, zoom_controls

# A section gives None if it has nothing to show, and must bound its own size.
Section = Callable[[PageData], Child]
_BESIDE_THE_FINDINGS: tuple[Section, ...] = (
    *(timeline, step_time, lateness, comparison),
    *(readings, layout, device_charts),
)
_BELOW: tuple[Section, ...] = (faults, ranks, device_tables, spans, record)

_MOST_BYTES = 5_000_000
_DETAILS = (1, 1 / 4, 1 / 32)
_STYLES = ("colours.css", "page.css")
_SCRIPTS = tuple(
    f"scripts/{name}.js"
    for name in ("plot", "view", "time", "steps", "ranks", "sort", "figures", "page")
)


def write_html(run: Follower, path: str | os.PathLike[str]) -> Report:
    """Write the page, whole or not at all, and give the report that it shows."""
    if os.path.isdir(path):
        raise IsADirectoryError(f"cannot write {path}: it is a directory. Give a file's name.")
    # Opened first, so that a bad path is refused before a long run is read.
    with whole_or_nothing(os.fspath(path)) as file, contextlib.closing(StepLog()) as log:
        report = run.report(log.add)
        file.write(render_page(report, log, run.samples, run.read().use.processes))
    return report


def render_page(
    report: Report, log: StepLog, samples: Samples | None = None, processes: Sequence[Process] = ()
) -> bytes:
    """The sections bound their text, and where that is very long the charts give way to it."""
    for detail in _DETAILS:
        html = _document(PageData(report, Charts(log, report, detail), samples, processes)).encode()
        if len(html) < _MOST_BYTES:
            break
    return html


def _document(page: PageData) -> str:
    style, script = _shipped(_STYLES), '"use strict";\n' + _shipped(_SCRIPTS)
    policy = (
        f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)};"
        " img-src data:; base-uri 'none'; form-action 'none'"
    )
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=policy),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("title", f"{cut(page.report.run)} · stepring"),
        tag("link", rel="icon", href="data:,"),  # or a browser asks for /favicon.ico
        tag("style", style),
    )
    charts = tag("div.charts", (each(page) for each in _BESIDE_THE_FINDINGS))
    main = tag(
        "main",
        verdict(page),
        tag("noscript", tag("p.warning", "The charts need JavaScript. The rest is all here.")),
        zoom_controls(page),
        tag("div.diagnosis", findings(page), charts),
        (each(page) for each in _BELOW),
    )
    body = tag("body", heading(page), main, run_data(page), tag("script", script))
    return "<!doctype html>\n" + tostring(tag("html", head, body, lang="en"), "unicode", "html")


def _shipped(names: tuple[str, ...]) -> str:
    folder = files("stepring.views.html")
    return "".join(folder.joinpath(name).read_text("utf-8") for name in names)


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"
