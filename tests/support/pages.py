"""Writes runs for the HTML page, and reads its charts as a user would."""

import contextlib
from pathlib import Path

from stepring.live._follower import follow
from stepring.report import StepLog
from stepring.views.html._page import render_page, write_html
from support.jobs import Script


def train(path, ranks, steps, start=0.0, slow=None, phase="FORWARD", **about):
    """Steps of 1 s, and of 1.5 s where `slow(rank, step)`. Gives the scripts, and the time."""
    scripts = [Script(path, start, rank, **about) for rank in range(ranks)]
    now = start + 5
    for step in steps:
        delays = [0.5 if slow and slow(rank, step) else 0 for rank in range(ranks)]
        end = now + 1 + max(delays)
        for script, delay in zip(scripts, delays, strict=True):
            script.span("DATA", now, now + 0.02)
            script.emit(now + 0.02, "BATCH_START", step)
            script.span(phase, now + 0.02, now + 0.4 + delay)
            script.span("BACKWARD", now + 0.4 + delay, end)
            script.emit(end, "BATCH_END")
        now = end
    return scripts, now


def end(scripts, at, failure=None):
    """The last rank raises `failure`, if there is one."""
    for script in scripts:
        with script:
            if failure and script is scripts[-1]:
                keys = ("type", "message", "stacktrace")
                details = {f"exception.{key}": failure for key in keys}
                script.emit(at, "PROCESS_END", **{"stepring.outcome": "failed"}, **details)
            else:
                script.end(at + 1)


def page_of(run, **options):
    write_html(follow(run, **options), "report.html")
    return "report.html"


def page_with(report, windows=()):
    """Of a report that was changed after it was read."""
    with contextlib.closing(StepLog()) as log:
        for each in windows:
            log.add(each)
        Path("report.html").write_bytes(render_page(report, log))
    return "report.html"


def point_at(page, section, across, down=0.5):
    """The tooltip at these shares of a chart's area."""
    figure = page.locator(f"{section} figure").first
    (x, y, _, _), (left, top, right, bottom) = extent(figure), extent(figure.locator(".area"))
    x, y = left - x + across * (right - left), top - y + down * (bottom - top)
    figure.hover(position={"x": x, "y": y})
    return tooltip(page)


def extent(shapes):
    boxes = shapes.evaluate_all("all => all.map(each => each.getBoundingClientRect().toJSON())")
    sides = (("left", min), ("top", min), ("right", max), ("bottom", max))
    return [pick(box[side] for box in boxes if box["width"]) for side, pick in sides]


def tooltip(page):
    return " ".join(page.locator("#tooltip").inner_text().split())


def cells(page, rows):
    """The texts of the cells of some rows."""
    script = "all => all.map(row => [...row.cells].map(cell => cell.textContent))"
    return page.locator(rows).evaluate_all(script)
