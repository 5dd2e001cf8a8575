"""A test that takes `collector` runs once on each transport."""

import pytest

from support.collector import PROTOCOLS, Collector


@pytest.fixture(params=PROTOCOLS)
def protocol(request):
    return request.param


@pytest.fixture
def collector(protocol):
    with Collector(protocol) as collector:
        yield collector
