"""The page of `stepring runs`, in Chromium."""

from pathlib import Path

from support.browser import chromium, inaccessible, visit
from support.fleet import write_job
from support.processes import run_stepring

HOSTILE = "<img src=x onerror=alert(1)>"


def test_the_page_is_offline_keeps_names_as_text_and_works_by_keyboard_on_a_phone():
    for number, steps in enumerate((30, 200, 24, 95)):
        write_job(f"runs/job-{number}", ["a", f"</script>{HOSTILE}"], number, slow=1, steps=steps)
    Path(f"runs/{HOSTILE}").mkdir()
    Path(f"runs/{HOSTILE}/journal").touch()
    run_stepring("runs", "runs", "--html", "runs.html")

    phone = {"viewport": {"width": 360, "height": 700}}
    with (
        chromium() as browser,
        visit(browser, Path("runs.html").absolute().as_uri(), **phone) as seen,
    ):
        page = seen.page

        def names():
            return page.locator("#runs tbody tr:visible td:first-child").all_inner_texts()

        assert f"{HOSTILE} straggled in 4 of its 4 runs" in page.inner_text("#verdict")
        assert page.locator("img").count() == 0
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        latest_first = names()
        assert latest_first == ["job-3", "job-2", "job-1", "job-0", HOSTILE]

        page.get_by_label("Filter runs").focus()
        for _ in range(5):
            page.keyboard.press("Tab")
        assert page.evaluate("document.activeElement.textContent") == "Wall time"
        for order, key in (("1302", "Enter"), ("2031", "Space"), ("3210", "Enter")):
            page.keyboard.press(key)
            assert names() == [*(f"job-{each}" for each in order), HOSTILE]
        page.get_by_label("Filter runs").fill("DAMAGED")
        assert names() == [HOSTILE]

        page.get_by_label("Filter runs").fill("")
        colours = set()
        for scheme in ("light", "dark"):
            page.emulate_media(color_scheme=scheme)
            colours.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
            assert inaccessible(page) == {}
        assert len(colours) == 2
        assert (seen.errors, seen.requests) == ([], [])
