"""The system's Chromium, driven by Playwright and kept off the network."""

import contextlib
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from axe_playwright_python.sync_playwright import Axe
from playwright.sync_api import Page, sync_playwright

from support.processes import require_program

_OFFLINE = (
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


@contextlib.contextmanager
def chromium():
    """A browser. Starting one takes a second or so, so share it between a module's tests."""
    program = require_program("chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=_OFFLINE)
        with contextlib.closing(browser):
            yield browser


@dataclass
class Visit:
    page: Page
    errors: list[str] = field(default_factory=list)  # of the console, and uncaught
    requests: list[str] = field(default_factory=list)  # all but the page's own


@contextlib.contextmanager
def visit(browser, url, **options):
    """`url` in a fresh context with Playwright's `options`. Only files and loopback are served."""
    with contextlib.closing(browser.new_context(**options)) as context:
        seen = Visit(context.new_page())
        context.route(lambda to: urlsplit(to).hostname not in (None, "127.0.0.1"), _refuse)
        seen.page.set_default_timeout(60_000)  # the machine may be loaded
        seen.page.on("request", lambda sent: sent.url == url or seen.requests.append(sent.url))
        seen.page.on("console", lambda said: said.type != "error" or seen.errors.append(said.text))
        seen.page.on("pageerror", lambda error: seen.errors.append(str(error)))
        seen.page.goto(url)
        yield seen


def inaccessible(page):
    """What axe-core finds wrong with the page as it now is: each rule, and where it is broken."""
    found = Axe().run(page).response["violations"]
    return {each["id"]: [node["target"] for node in each["nodes"]] for each in found}


def _refuse(route):
    route.abort()
