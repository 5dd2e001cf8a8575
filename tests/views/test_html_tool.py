"""Zooming, comparing and sorting on the HTML page, by pointer and keyboard, in Chromium."""

import os
from dataclasses import replace

import numpy as np
import pytest

from stepring.live._follower import follow
from support.browser import inaccessible
from support.ddp import Job
from support.pages import cells, end, extent, page_of, page_with, point_at, tooltip, train
from support.pipeline import Pipeline
from support.windows import window

FAILURE = {"exception.type": "RuntimeError", "stepring.exception": 1}
WHOLE = "Step 3 of attempt 1 to step 199 of attempt 2: 204 in all, 1.15 s on average."


def type_range(page, first, last, attempt=None):
    for name, step in (("from", first), ("to", last)):
        page.fill(f"[name={name}]", str(step))
        if attempt:
            page.fill(f"[name={name}-attempt]", str(attempt))
    page.press("[name=to]", "Enter")


def type_ranks(page, ranks):
    page.fill("#picked", ranks)
    page.press("#picked", "Enter")


def compared(page):
    return {name: rest for name, *rest in cells(page, "#comparison tr")}


def ranks_in_order(page):
    return [int(row[0]) for row in cells(page, "#ranks tbody tr")]


def keys(page, *names):
    for name in names:
        page.keyboard.press(name)


def test_a_drag_a_typed_range_and_the_buttons_zoom_all_charts_together(troubled, show):
    page = show(page_of(troubled))
    assert page.inner_text("#range") == WHOLE

    type_range(page, 90, 109, attempt=2)
    assert (
        page.inner_text("#range") == "Steps 90 to 109 of attempt 2: 20 in all, 1.25 s on average."
    )
    assert point_at(page, "#steps", 0.01).startswith("Step 90 of attempt 2 in all 1 s")
    assert point_at(page, "#lateness", 0.99, 5.5 / 8).startswith("Step 109 of attempt 2, rank 5")
    assert "straggler" not in point_at(page, "#timeline", 9 / 25)  # it begins after 10 s of 25
    assert "straggler" in point_at(page, "#timeline", 11 / 25)

    point_at(page, "#steps", 15.5 / 20)
    page.mouse.down()
    point_at(page, "#steps", 12.5 / 20)
    page.mouse.up()
    assert page.inner_text("#range").startswith("Steps 102 to 105 of attempt 2: 4 in all, 1.5 s")
    assert page.input_value("[name=from]") == "102"
    for button, steps in (("out", "100 to 107"), ("later", "104 to 111"), ("in", "106 to 109")):
        page.click(f"#zoom [name={button}]")
        assert page.inner_text("#range").startswith(f"Steps {steps} ")

    type_range(page, 500, 600)
    assert page.inner_text("#range").startswith("None of those steps is on the page")
    page.click("text=Whole run >> nth=0")
    assert page.inner_text("#range") == WHOLE

    point_at(page, "#timeline", 10.5 / 266)  # step 5 runs from 10 s to 11 s
    page.mouse.down()
    point_at(page, "#timeline", 30.5 / 266)
    page.mouse.up()
    assert page.inner_text("#range").startswith("Steps 5 to 25 of attempt 1")


def test_a_finding_zooms_to_its_steps_and_picks_its_rank(troubled, show):
    page = show(page_of(troubled))

    page.click("#fixes a[href^='#finding']")
    assert page.inner_text("#range").startswith("Steps 100 to 159 of attempt 2: 60 in all, 1.5 s")
    assert compared(page) == {
        "In a step": ["Median rank", "Rank 5"],
        "DATA": ["20 ms", "20 ms"],
        "FORWARD": ["380 ms", "880 ms +500 ms"],
        "BACKWARD": ["1.1 s", "600 ms \N{MINUS SIGN}500 ms"],
        "Late by": ["0", "500 ms"],
    }
    assert page.inner_text("#measure option:checked") == "FORWARD"
    assert page.is_checked("[aria-label='Compare rank 5']")
    assert 0 < extent(page.locator("#steps"))[1] < 200

    page.click(".finding button")
    assert (page.inner_text("#range"), page.input_value("#picked")) == (WHOLE, "")


def test_ranks_are_picked_three_ways_and_their_collectives_compared_in_the_range(show):
    Pipeline("run", 4, 1, noise=0).train(43, lambda rank, step, _: 1 + (rank == 2 and step >= 23))
    page = show(page_of("run"))
    assert compared(page)["In a step"][-1] == "Rank 2"  # the latest, until one is picked

    type_ranks(page, "0 - 1")
    page.uncheck("[aria-label='Compare rank 0']")
    point_at(page, "#lateness", 0.5, 2.5 / 4)
    page.mouse.down()
    page.mouse.up()
    assert page.input_value("#picked") == "1, 2"
    type_range(page, 3, 22)
    assert compared(page)["all_reduce (dp)"] == ["5 ms"] * 3
    type_range(page, 24, 42)
    assert compared(page)["FORWARD"] == ["40 ms", "40 ms", "80 ms +40 ms"]
    assert compared(page)["all_reduce (dp)"] == ["135 ms", "135 ms", "10 ms \N{MINUS SIGN}125 ms"]
    page.select_option("#measure", label="all_reduce (dp)")
    page.press("#compare figure", "Home")
    assert tooltip(page) == "all_reduce (dp), step 24 median rank 135 ms rank 1 135 ms rank 2 10 ms"

    for typed, problem in (
        ("9", "no steps of rank 9"),
        ("x", "such as 0, 4-6"),
        ("3-1", "such as"),
    ):
        type_ranks(page, typed)
        assert problem in page.inner_text("#pick-problem")
        assert compared(page)["In a step"] == ["Median rank", "Rank 1", "Rank 2"]


def test_two_ranks_are_compared_with_each_other(show):
    os.mkdir("run")
    end(*train("run", 2, range(40), slow=lambda rank, _: rank == 1))
    page = show(page_of("run"))
    assert compared(page)["In a step"] == ["Rank 1", "Rank 0"]
    assert compared(page)["BACKWARD"] == ["600 ms \N{MINUS SIGN}500 ms", "1.1 s"]
    assert page.inner_text("#measure option:checked") == "FORWARD"

    type_ranks(page, "0")
    assert compared(page)["BACKWARD"] == ["1.1 s +500 ms", "600 ms"]


def test_a_loss_that_was_there_from_the_start_is_drawn_in_the_warm_up_steps_too(show):
    os.mkdir("run")
    end(*train("run", 3, range(40), slow=lambda rank, _: rank == 1))
    page = show(page_of("run"))
    assert point_at(page, "#timeline", 6 / 66) == point_at(page, "#timeline", 40 / 66)
    assert "waiting for a straggler ≈ 20 s" in tooltip(page)


def test_no_training_is_drawn_after_a_fault(show):
    """Both the stall and the 5 s after the fault are in the bucket `other`."""
    job = Job("run", 1).train(range(50))
    with job.span("LOGGING"):
        job.now[0] += 5
    job.train(range(50, 100))
    job.emit(0, "EXCEPTION_DETECTED", **FAILURE)
    job.now[0] += 5
    job.emit(0, "PROCESS_END", **FAILURE, **{"stepring.outcome": "failed"})
    job.commit()
    page = show(page_of("run"))
    assert "in stalls" in page.inner_text("#losses")
    assert point_at(page, "#timeline", 16 / 20).endswith("outside completed batches 5 s")


def test_the_cost_of_faults_links_to_them(troubled, show):
    page = show(page_of(troubled))
    page.click("#fixes li:has-text('1 fault') a")
    assert "MemoryError" in page.inner_text("section:target")


def test_ranks_sort_by_value_and_stay_sorted_as_the_range_changes(show):
    os.mkdir("run")
    end(*train("run", 12, range(60), slow=lambda rank, step: rank == (10 if step < 40 else 2)))
    page = show(page_of("run"))

    page.click("#ranks th >> text=FORWARD")
    assert ranks_in_order(page)[:2] == [10, 2]
    type_range(page, 40, 59)
    assert ranks_in_order(page)[0] == 2
    page.click("#ranks th >> text=BACKWARD")  # 1.1 s is more than 600 ms
    assert ranks_in_order(page)[-1] == 2
    page.press("#ranks th button >> text=Rank", "Enter")
    assert ranks_in_order(page) == [*range(12)]
    keys(page, "Enter")
    assert ranks_in_order(page) == [*range(12)][::-1]
    assert page.locator("#ranks [aria-sort=descending]").all_inner_texts() == ["Rank"]


def test_the_keyboard_alone_reaches_reads_and_zooms_every_chart(troubled, show):
    page = show(page_of(troubled))
    read = []
    while len(read) < page.locator("figure").count():
        keys(page, "Tab")
        if page.locator("figure:focus").count():
            read.append(page.inner_text("#spoken"))
        assert not page.locator("#ranks :focus").count(), "a chart was passed by"
    assert read[0] == "Attempt 1, from 0. starting up 5.02 s"
    assert read[2].startswith("Step 3 of attempt 1. in all 1 s. BACKWARD 600 ms")
    assert len(set(read)) == 5

    page.focus("#lateness figure")
    keys(page, "End", "PageUp", "PageUp", *["ArrowDown"] * 5)
    assert tooltip(page) == "Step 157 of attempt 2, rank 5 rank 5 500 ms"
    keys(page, "Enter")
    assert page.input_value("#picked") == "5"
    keys(page, *["Shift+ArrowRight"] * 7, "Enter")
    assert page.inner_text("#range").startswith("Steps 157 to 164 of attempt 2")
    keys(page, "+", "+", "+")
    assert page.inner_text("#range") == "Step 157 of attempt 2: 1.5 s."
    keys(page, "-")
    assert page.inner_text("#range").startswith("Steps 156 to 157 ")
    keys(page, "0", "Escape")
    assert (page.inner_text("#range"), page.locator("#tooltip").count()) == (WHOLE, 0)


def test_a_run_that_died_before_any_step_zooms_in_time(show):
    os.mkdir("run")
    scripts, now = train("run", 3, ())
    for script in scripts:
        with script:
            script.emit(now, "BATCH_START", 0)
            script.emit(595 + now, "PROCESS_LOST")
    page = show(page_of("run"))
    assert page.inner_text("#range") == "From 0 to 0:10:00."

    page.click("#zoom [name=in]")
    assert page.inner_text("#range") == "From 0:02:30 to 0:07:30."
    assert "0:05:00" in page.text_content("#timeline svg")


def with_a_straggler(troubled, steps, ranks, first, last):
    """A page on which rank 1 is 0.5 s slower from step `first` to `last`."""
    report = follow(troubled).report()
    finding = replace(report.findings[0], attempt=1, steps=((first, last),), rank=1, ranks=(1,))
    per_rank = [replace(report.per_rank[0], rank=rank) for rank in range(ranks)]
    forward_s = np.full((steps, ranks), 0.49, np.float32)
    forward_s[first : last + 1, 1] += 0.5
    size = 2**18 // ranks
    windows = (window(at, forward_s[at : at + size]) for at in range(0, steps, size))
    changes = {"attempts": 1, "faults": (), "findings": [finding], "per_rank": per_rank}
    return page_with(replace(report, **changes), windows)


def test_a_long_run_is_whole_around_a_finding_and_says_where_it_is_coarse(troubled, show):
    page = show(with_a_straggler(troubled, 500_000, 3, 300_001, 400_000))
    assert os.path.getsize("report.html") < 5_000_000
    assert "Coarse where the axis is dashed: up to 256 steps" in page.inner_text("#range")

    type_range(page, 299_991, 300_010)
    assert page.inner_text("#range") == "Steps 299,991 to 300,010: 20 in all, 1.25 s on average."
    assert page.get_attribute("#steps .coarse", "d") == ""
    type_range(page, 100_000, 100_010)
    assert page.inner_text("#range").startswith("Widened to whole columns. Steps 99,840 to 100,095")
    assert page.get_attribute("#steps .coarse", "d")


def test_a_wide_run_is_exact_for_a_finding_and_marks_what_is_approximate(troubled, show):
    page = show(with_a_straggler(troubled, 600, 2048, 301, 400))
    assert os.path.getsize("report.html") < 5_000_000
    assert "The page holds 1,024" in page.text_content("#ranks")

    page.click(".finding button")
    type_ranks(page, "1, 700")
    assert compared(page)["FORWARD"] == ["490 ms", "990 ms +500 ms", "490 ms"]
    type_range(page, 101, 103)
    assert compared(page)["FORWARD"] == ["≈ 490 ms"] * 3
    assert page.inner_text("#compared").startswith("≈ These are of steps 96 to 111")
    assert page.text_content("#ranks .groups th").startswith("≈")
    type_ranks(page, "1")
    assert page.inner_text("#compared") == "Means over steps 101 to 103."


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 360)])
def test_axe_finds_nothing_wrong(scheme, width, show):
    os.mkdir("run")
    Pipeline("run", 2, 2).train(23, lambda rank, *_: 1.7 if rank == 2 else 1)
    end(*train("run", 4, range(10, 30), start=60), failure="MemoryError")
    page = show(page_of("run"), color_scheme=scheme, viewport={"width": width, "height": 800})

    page.click(".finding button")
    page.click(".finding summary")
    page.click("#ranks th >> text=Host")
    page.press("#steps figure", "End")
    assert page.locator("section").count() == 10
    assert inaccessible(page) == {}
    assert page.evaluate("document.documentElement.scrollWidth") == width
