import pytest

import stepring
from support.collector import PROTOCOLS, Accept, Collector
from support.processes import run_stepring


def record():
    with stepring.start() as recorder, recorder.span("BATCH"):
        return recorder.path


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_stored_run_is_sent_once_unless_asked_again(protocol):
    path = record()
    with Collector(protocol) as collector:
        command = ("export", path, "--otlp", collector.endpoint, "--protocol", protocol)
        assert "5 log records and spans" in run_stepring(*command).stdout
        assert "--again" in run_stepring(*command).stdout
        assert len(collector.spans) == 1
        run_stepring(*command, "--again")
        first, second = collector.spans
        assert first.span_id == second.span_id


def test_a_rejection_is_an_error():
    path = record()
    with Collector() as collector:
        collector.script(Accept(rejected=1, message="too old"))
        (line,) = run_stepring(
            "export", path, "--otlp", collector.endpoint, code=1
        ).stderr.splitlines()
    assert "1 rejected" in line
    assert "too old" in line
