"""`stepring report --html`, in Chromium."""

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
from stepring.model.report._report import Gpu, Raised, RankUsage, StackGroup
from stepring.model.report._work import Logged, Stretch, Throughput
from stepring.views.html._page import write_html
from support.browser import visit
from support.jobs import T0
from support.pages import cells, end, extent, page_of, page_with, point_at, tooltip, train
from support.pipeline import Pipeline
from support.windows import window

HOSTILE = "</script><img src=x onerror=alert(1)><!--\x1b[31m&lt;"
SHOWN = HOSTILE.replace("\x1b", "\\x1b")


def test_the_page_tells_of_the_fault_and_the_straggler(troubled, show):
    report = to_json(write_html(follow(troubled), "report.html"))
    page = show("report.html")

    assert report == stepring.open_run(troubled).report()
    assert f"Net goodput is {report['net_goodput']:.0%}" in page.inner_text("#verdict h2")
    assert report["findings"][0]["summary"] in page.inner_text(".finding")
    assert "Rank 7 failed" in page.inner_text("#faults")
    assert "straggler" in page.inner_text("#ranks tbody tr:nth-child(6)")
    assert "The record is complete" in page.inner_text("#record")
    assert point_at(page, "#timeline", 60 / report["wall_s"]) == "Attempt 1, from 55 s down 15 s"
    assert point_at(page, "#lateness", 0.65, 5.5 / 8).endswith("rank 5 500 ms")
    assert point_at(page, "#lateness", 0.65, 4.5 / 8).endswith("rank 4 on time")


def test_the_losses_add_up_and_a_stragglers_wait_is_drawn_as_one(troubled, show):
    report = write_html(follow(troubled), "report.html")
    page = show("report.html")

    parts = {
        name: rest
        for name, *rest in map(str.splitlines, page.locator("#losses li").all_inner_texts())
    }
    assert sum(round(float(share[:-1]) * 10) for _, share in parts.values()) == 1000
    assert parts["waiting for a straggler"][0] == "30 s"
    assert float(parts["training"][1][:-1]) == pytest.approx(report.net_goodput * 100, abs=0.1)
    fixes = page.locator("#fixes li").all_inner_texts()
    assert len(fixes) == len(report.fixes) == 4
    assert all(fix.summary in text for fix, text in zip(report.fixes, fixes, strict=True))

    # Steps 100 to 159 run from 135 s to 225 s.
    assert "waiting for a straggler ≈ 30 s" in point_at(page, "#timeline", 180 / report.wall_s)
    assert "straggler" not in point_at(page, "#timeline", 120 / report.wall_s)
    assert point_at(page, "#steps", 0.65).endswith(
        "in all 1.5 s waiting for other ranks 500 ms BACKWARD 600 ms FORWARD 380 ms DATA 20 ms"
    )
    assert "held_share" not in page.text_content("#findings")


def test_a_failed_run_leads_with_its_error(show):
    os.mkdir("run")
    scripts, now = train("run", 2, range(20))
    scripts[1].span("LOAD", now, now + 7, status="failed")
    end(scripts, now + 7, failure="MemoryError")
    page = show(page_of("run"))

    assert "MemoryError: MemoryError" in page.inner_text("#verdict .exception")
    assert page.locator("#faults pre").is_visible()
    assert ["LOAD", "1", "0", "7 s", "-", "-", "7 s on rank 1", "1 failed"] in cells(
        page, "#spans tr"
    )
    assert "--json" not in page.text_content("main")


def test_throughput_and_readings_have_figures_and_charts_that_zoom(troubled, show):
    windows = []
    report = follow(troubled).report(windows.append)
    rates = tuple(Stretch(2, step, step + 9, *[4000.0 + step] * 3) for step in range(40, 200, 10))
    losses = [Stretch(2, step, step, *[step / 10] * 3) for step in range(40, 190)]
    losses.append(Stretch(2, 190, 199, None, None, None, 80))
    throughput = Throughput(None, 4120.0, 0.41, notes=("A doubt.",), series={"tokens_per_s": rates})
    readings = {
        "loss": Logged(4.0, None, 4.0, 18.9, 190, tuple(losses)),
        HOSTILE: Logged(1, 1, 1, 1, None),
    }
    page = show(page_with(replace(report, throughput=throughput, readings=readings), windows))

    figures = " ".join(page.inner_text(".figures").split())
    assert "Tokens a second 4,120 MFU 41% Last loss not finite" in figures
    assert "A doubt." in page.inner_text("#verdict")
    loss, other = cells(page, "#readings tbody tr")
    assert (loss, other[0]) == (["loss", "4", "not finite", "4", "18.9", "step 190"], SHOWN)
    chart = page.locator("#readings figure")
    chart.last.press("End")
    assert tooltip(page) == "Steps 190 to 199 of attempt 2 NaN or infinite 80 values"
    page.click(".finding button")
    chart.first.press("Home")
    assert tooltip(page) == "Steps 80 to 89 of attempt 2 mean Tokens a second 4,080"
    chart.last.press("End")
    assert tooltip(page) == "Step 171 of attempt 2 loss 17.1"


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
    assert page.locator("figure:has(.mark)").count() == page.locator("figure").count() == 5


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
    assert point_at(page, "#timeline", 0.5).endswith("hung 9.99 min")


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
    for place in (
        "#findings",
        "#steps .legend",
        ".exception",
        "pre",
        "#ranks",
        "#spans",
        "#comparison",
        "#measure",
    ):
        assert SHOWN[:45] in page.text_content(place), place
    for across in (0.02, 0.5, 0.98):
        assert SHOWN[:45] in point_at(page, "#steps", across)
        left, top, right, bottom = extent(page.locator("#tooltip"))
        assert (left >= 0, top >= 0, right <= 360, bottom <= 740) == (True,) * 4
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
    page = show(page_with(report), viewport={"width": 360, "height": 740})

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
    text, ranks = "&" * 2000, list(range(1100))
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
    losses = {f"{i}{text[:200]}": 1 / 3 for i in range(40)}
    series = tuple(Stretch(1, 10**9 + i, 10**9 + i, *[-1e-9 / 3] * 3) for i in range(512))
    report = replace(
        report,
        run=text,
        findings=[replace(finding, rank=rank) for rank in ranks],
        diagnosis=replace(report.diagnosis, notes=[text] * 100),
        faults=[replace(fault, attempt=attempt) for attempt in range(1, 801)],
        per_rank=[replace(row, rank=rank) for rank in ranks],
        spans=[replace(report.spans[0], name=f"{i}{text[:200]}") for i in range(5000)],
        timeline=[replace(each, loss_s=losses) for each in report.timeline] * 200,
        loss_s=losses,
        fixes=[replace(report.fixes[0], summary=text, advice=text)] * 100,
        readings={f"{i}{text}": Logged(1, 1, 1, 1, None, series) for i in range(100)},
        throughput=Throughput(notes=(text,) * 100, series={"tokens_per_s": series}),
        devices=[Gpu(text, 0, text, text, text, (0,), {})] * 1100,
        rank_usage=[RankUsage(0, text, {})] * 1100,
    )
    forward_s, own = np.full((800, len(ranks)), 0.35, np.float32), [f"{i}{text}" for i in range(14)]
    forward_s[634, 1050] += 89
    page = show(page_with(report, [window(10**9, forward_s, own=own)]))

    assert os.path.getsize("report.html") < 5_000_000
    assert "worst: 90 s, step 1,000,000,634" in page.text_content("#steps svg")
    assert page.locator("#lateness svg .spike").count() == 1
    assert "The 50 costliest of 1,100" in page.text_content("#findings")
    assert "--json" not in page.text_content("main")


def test_a_bad_path_is_refused_and_a_failure_leaves_the_old_page(troubled):
    with pytest.raises(OSError, match=r"cannot write nowhere/report\.html: its directory does not"):
        write_html(follow(troubled), "nowhere/report.html")
    with pytest.raises(OSError, match=r"cannot write \.: it is a directory"):
        write_html(follow(troubled), ".")

    Path("report.html").write_text("old")
    with pytest.raises(stepring.RunError):
        page_of(troubled, use=9)
    assert (os.listdir(), Path("report.html").read_text()) == (["report.html"], "old")
