import contextlib
from pathlib import Path

import pytest

from support.browser import chromium, visit
from support.pages import end, train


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


@pytest.fixture(scope="module")
def troubled(tmp_path_factory):
    """Rank 7 fails after step 49. From step 40 again, rank 5 is slow in steps 100 to 159."""
    path = tmp_path_factory.mktemp("troubled")
    end(*train(path, 8, range(50)), failure="MemoryError")
    end(*train(path, 8, range(40, 200), 70, lambda rank, step: rank == 5 and 100 <= step < 160))
    return path
