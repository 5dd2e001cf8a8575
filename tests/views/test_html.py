"""`stepring report --html`, in Chromium."""

import contextlib
import json
import os
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import stepring
from stepring.live._follower import follow
from stepring.model.report._json import to_json
from stepring.model.report._report import Raised, StackGroup
from stepring.report._charts import Charts
from stepring.views.html._data import PageData
from stepring.views.html._page import render_page, write_html
from support.browser import chromium, visit
from support.jobs import T0, Script
from support.pipeline import Pipeline
from support.windows import window

HOSTILE = "</script><img src=x onerror=alert(1)><!--\x1b[31m&lt;"
SHOWN = HOSTILE.replace("\x1b", "\\x1b")


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def show(browser):
    """Opens a file, and fails the test if the page logs an error or asks for anything."""
    visits = []
    with contextlib.ExitStack() as stack:

        def opened(path, **options):
            url = Path(path).absolute().as_uri()
            visits.append(stack.enter_context(visit(browser, url, **options)))
            return visits[-1].page

        yield opened
        assert [each.errors + each.requests for each in visits] == [[]] * len(visits)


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


@pytest.fixture(scope="module")
def troubled(tmp_path_factory):
    """Rank 7 fails after step 49. From step 40 again, rank 5 is slow in steps 100 to 159."""
    path = tmp_path_factory.mktemp("troubled")
    end(*train(path, 8, range(50)), failure="MemoryError")
    end(*train(path, 8, range(40, 200), 70, lambda rank, step: rank == 5 and 100 <= step < 160))
    return path


def point_at(page, section, across, down=0.5):
    """The tooltip at these shares of a chart's area."""
    figure = page.locator(f"{section} figure").first
    (x, y, _, _), (left, top, right, bottom) = extent(figure), extent(figure.locator(".area"))
    x, y = left - x + across * (right - left), top - y + down * (bottom - top)
    figure.hover(position={"x": x, "y": y})
    return " ".join(page.locator("#tooltip").inner_text().split())


def extent(shapes):
    boxes = shapes.evaluate_all("all => all.map(each => each.getBoundingClientRect().toJSON())")
    sides = (("left", min), ("top", min), ("right", max), ("bottom", max))
    return [pick(box[side] for box in boxes if box["width"]) for side, pick in sides]


def test_the_page_tells_of_the_fault_and_the_straggler(troubled, show):
    report = to_json(write_html(follow(troubled), "report.html"))
    page = show("report.html")

    assert report == stepring.open_run(troubled).report()
    assert f"{report['goodput']:.0%}" in page.inner_text("#verdict .figures")
    assert report["findings"][0]["summary"] in page.inner_text(".finding")
    assert "Rank 7 failed" in page.inner_text("#faults")
    assert "straggler" in page.inner_text("#ranks tbody tr:nth-child(6)")
    assert "The record is complete" in page.inner_text("#record")
    assert (
        point_at(page, "#timeline", 60 / report["wall_s"]) == "Attempt 1, from 55 s downtime 15 s"
    )
    assert "of attempt 2 in all 1.5 s" in point_at(page, "#steps", 0.65)
    assert point_at(page, "#lateness", 0.65, 5.5 / 8).endswith("rank 5 500 ms")
    assert point_at(page, "#lateness", 0.65, 4.5 / 8).endswith("rank 4 on time")


def test_a_finding_marks_its_steps_while_hovered_and_stays_once_clicked(troubled, show):
    page = show(page_of(troubled))
    marks = page.locator("#lateness .mark")
    assert marks.count() == 0

    page.hover(".finding p")
    assert extent(marks) == pytest.approx(extent(page.locator("#lateness .area.late5")), abs=4)
    page.hover("h1")
    assert marks.count() == 0
    page.click(".finding button")
    page.hover("h1")
    assert page.locator("figure:has(.mark)").count() == page.locator("figure").count() == 4


def test_a_hang_is_marked_after_the_last_step_on_the_rank_that_hung(show):
    os.mkdir("run")
    scripts, now = train("run", 4, range(30))
    for rank, script in enumerate(scripts):
        with script:
            script.emit(now, "BATCH_START", 30)
            script.emit(now + 0.01, "FORWARD_START")
            if rank != 2:
                script.emit(now + 0.4, "FORWARD_END")
                script.emit(now + 0.4, "BACKWARD_START")
            script.emit(now + 600, "PROCESS_LOST")
    page = show(page_of("run"))

    page.click(".finding button:text('hang')")
    assert "rank 2 hung" in page.text_content("#lateness svg")
    marked, steps = (extent(page.locator(f"#steps {each}")) for each in (".mark", ".area"))
    assert marked[2] == pytest.approx(steps[2], abs=2)
    assert point_at(page, "#timeline", 0.5).endswith("detection 10 min")


def test_ranks_are_arranged_by_the_layout_and_the_slow_one_stands_out(show):
    Pipeline("run", 4, 3).train(43, lambda rank, *_: 1.7 if rank == 6 else 1)
    page = show(page_of("run"))
    assert "dp 4 x pp 3" in page.inner_text("#layout p")
    assert page.inner_text("#layout tr:nth-child(3)").split() == ["pp", "1", "4", "5", "6", "7"]
    assert page.locator("#layout td.late5").all_inner_texts() == ["6"]


def test_the_theme_follows_the_system_until_it_is_switched_and_print_is_light(troubled, show):
    page = show(page_of(troubled), color_scheme="light")

    def colours():
        return page.evaluate(
            "['body', '.late5.area'].map(each => getComputedStyle(document.querySelector(each)))"
            ".flatMap(style => [style.color, style.fill])"
        )

    light = colours()
    page.emulate_media(color_scheme="dark")
    dark = colours()
    assert (dark[0] != light[0], dark[3] != light[3]) == (True, True)
    page.click("#theme")
    assert colours() == light
    page.click("#theme")
    assert colours() == dark
    page.emulate_media(media="print")
    assert colours() == light


def test_users_text_stays_text_and_fits_a_phone(show):
    run = Path("<b onclick=x>\a&amp;")
    run.mkdir()
    scripts, now = train(run, 2, range(30), phase=HOSTILE, **{"host.name": HOSTILE})
    end(scripts, now, failure=HOSTILE)
    rule = {"id": "mine", "fact_type": "mine", "scope": "window", "when": "steps > 0"}
    texts = {"summary": HOSTILE, "advice": HOSTILE}
    Path("rules.yaml").write_text(json.dumps({"rules": [rule | texts]}))
    page = show(page_of(run, rules="rules.yaml"), viewport={"width": 360, "height": 740})

    assert page.inner_text("h1") == "<b onclick=x>\\x07&amp;"
    for place in ("#findings", "#steps .legend", ".exception", "pre", "#ranks", "#spans"):
        assert SHOWN in page.text_content(place), place
    assert SHOWN in point_at(page, "#steps", 0.5)
    assert page.locator("img, [onclick]").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_a_cause_and_the_odd_stack_show_at_once_and_the_rest_unfold_as_text(troubled, show):
    report = follow(troubled).report()
    library = ("site-packages/torch/a.py:1 g",) * 9
    odd = (f"a{HOSTILE}.py:8 main", *library)
    groups = (StackGroup((5,), False, odd), StackGroup((0, 1, 2), False, library))
    finding = replace(report.findings[0], cause="cpu_quota", stack=odd, stacks=groups)
    fault = replace(report.faults[0], cause=HOSTILE, stack=odd)
    report = replace(report, findings=[finding], faults=[fault])
    Path("report.html").write_bytes(render_page(PageData(report, Charts())).encode())
    page = show("report.html", viewport={"width": 360, "height": 740})

    assert page.inner_text(".cause") == "Cause: CPU quota"
    assert page.locator(".stack b:visible").all_inner_texts() == [f"a{SHOWN}.py:8 main"] * 2
    page.click("text=2 different stacks")
    titles = page.locator("#findings details .stack p:visible").all_inner_texts()
    assert titles == ["Rank 5", "Ranks 0-2"]
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_the_policy_stops_a_script_that_was_not_shipped(troubled, browser):
    path = Path(page_of(troubled)).absolute()
    path.write_text(path.read_text().replace("<main>", "<script>window.ran = 1</script><main>"))

    with visit(browser, path.as_uri()) as seen:
        assert seen.page.evaluate("window.ran") is None
        assert "Content Security Policy" in seen.errors[0]


def test_an_empty_run_has_a_verdict_and_no_charts(show):
    os.makedirs("run/journal")
    page = show(page_of("run"))

    assert page.inner_text("#verdict") == "No training batch has been completed."
    assert page.locator("figure").count() == 0


def test_one_rank_that_is_still_running_has_step_times_and_no_heat_map(show):
    os.mkdir("run")
    (script,), _ = train("run", 1, range(20), start=time.time() - T0 / 1e9 - 25)
    with script:
        pass
    page = show(page_of("run"))

    assert "still running" in page.inner_text("#verdict")
    assert "in all 1 s" in point_at(page, "#steps", 0.5)
    assert page.locator("#lateness").count() == 0


def test_the_largest_page_is_under_5_mb_and_still_shows_one_stall(troubled, show):
    """Every list is past its limit, and every text is as long and as costly to escape as can be."""
    report = follow(troubled).report()
    text, ranks = "&" * 20_000, list(range(2048))
    finding = replace(
        report.findings[0],
        **dict.fromkeys(("type", "rule", "summary", "advice"), text),
        evidence={f"{i}{text}": 1.5 for i in range(40)},
        steps=[(step, step) for step in range(10**9, 10**9 + 128, 2)],
        cause=text,
        stacks=[StackGroup(tuple(ranks[::2]), False, (text,) * 200)] * 16,
    )
    exception = Raised(*[f"{text[:500]}\n" * 500] * 3)
    fault = replace(report.faults[0], host="<" * 200 + text, exception=exception)
    fault = replace(fault, cause=text, stack=(text,) * 200)
    row = replace(report.per_rank[0], host=text, phase=text, phase_age_s=1)
    report = replace(
        report,
        run=text,
        findings=[replace(finding, rank=rank) for rank in ranks],
        diagnosis=replace(report.diagnosis, notes=[text] * 100),
        faults=[replace(fault, attempt=attempt) for attempt in range(1, 801)],
        per_rank=[replace(row, rank=rank) for rank in ranks],
        spans=[replace(report.spans[0], name=f"{i}{text[:200]}") for i in range(5000)],
        timeline=report.timeline * 400,
    )
    charts, generator = Charts(), np.random.default_rng(0)
    step_s, late_s = np.ones(2048), generator.random((2048, len(ranks)), np.float32) / 7e4
    step_s[1234], late_s[1234, 1500] = 90, 89
    charts.add(window(10**9, step_s, late_s, phases=[f"{i}{text}" for i in range(100)]))

    size = Path("large.html").write_bytes(render_page(PageData(report, charts)).encode())
    page = show("large.html")

    assert size < 5_000_000
    assert "worst: 90 s, step 1,000,001,234" in page.text_content("#steps svg")
    assert page.locator("#lateness svg .spike").count() == 1
    assert "The 50 costliest of 2,048" in page.text_content("#findings")


def test_a_bad_path_is_refused_and_a_failure_leaves_the_old_page(troubled):
    with pytest.raises(OSError, match=r"cannot write nowhere/report\.html: its directory does not"):
        write_html(follow(troubled), "nowhere/report.html")
    with pytest.raises(OSError, match=r"cannot write \.: it is a directory"):
        write_html(follow(troubled), ".")

    Path("report.html").write_text("old")
    with pytest.raises(stepring.RunError):
        page_of(troubled, use=9)
    assert (os.listdir(), Path("report.html").read_text()) == (["report.html"], "old")
