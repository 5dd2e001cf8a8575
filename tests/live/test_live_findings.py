"""Findings from the flushers of real processes."""

from contextlib import ExitStack
from pathlib import Path

import pytest

import stepring
from support.collector import Collector
from support.live_job import gauge, scraped, slow_job, told
from support.processes import helpers, start_script, wait_until, warnings_in
from support.servers import free_ports, listening

EVERY_WINDOW = """
window: {steps: 2}
rules:
  - {id: mine, when: steps > 0, summary: Here is a window., advice: Carry on.}
"""

STEADY = """
    import select, sys
    import numpy, stepring
    if sys.argv[1] == "hyperpod":
        from stepring.recording._start import start_for_framework
        recorder = start_for_framework({}, resource={".hyperpod.ranks": "all"})
    else:
        recorder = stepring.start(flusher=sys.argv[1])
    if sys.argv[2:]:
        sys.modules[sys.argv[2]] = None
    while not select.select([0], [], [], 0)[0]:
        with recorder.span("BATCH"):
            select.select([], [], [], 0.02)
"""


def test_a_straggler_and_a_hang_are_reported_while_they_last_and_the_gil_is_held(tmp_path):
    straggler = {"type": "straggler", "rank": "1", "phase": "DATA", "observer": "0"}
    hung = {"type": "hang", "rank": "1", "phase": "FORWARD"}
    with Collector() as collector, ExitStack() as stack:
        (port,) = free_ports(1)  # only now, or the collector could be given it
        url = f"http://127.0.0.1:{port}"
        job = stack.enter_context(
            slow_job(collector.environ | {"STEPRING_METRICS_PORT": str(port)})
        )
        wait_until(lambda: listening(port))
        wait_until(lambda: scraped(url, "stepring_finding_active", **straggler) == [1])
        assert scraped(url, "stepring_finding_cost_seconds", **straggler)[0] > 0
        assert scraped(url, "stepring_hang_seconds") == [0]

        step = job.hang()
        hang = collector.wait_for(lambda: told(collector, type="hang"))[0]
        assert (hang["rank"], hang["step"], hang["phase"]) == (1, step, "FORWARD")
        assert (hang["change"], hang["ongoing"], hang["partial"]) == ("new", True, False)
        # The interval is a minute, so only the hang can have sent these.
        collector.wait_for(lambda: gauge(collector, "stepring_finding_active", **hung) == [1])
        assert gauge(collector, "stepring_hang_seconds")[-1] >= 3

        job.resume()
        (ended,) = collector.wait_for(lambda: told(collector, change="ended"))
        assert (ended["id"], ended["ongoing"]) == (hang["id"], False)
        collector.wait_for(lambda: gauge(collector, "stepring_hang_seconds")[-1] == 0)
        assert gauge(collector, "stepring_finding_active", **hung)[-1] == 0

        assert job.finish() == ""
        wait_until(lambda: not helpers(tmp_path))
    assert gauge(collector, "stepring_finding_active", **straggler)[-1] == 0
    assert told(collector, type="straggler", rank=1, phase="DATA", change="new")
    assert not told(collector, rank=0, type="hang") + told(collector, rank=0, type="straggler")


def test_a_users_rule_is_told_with_no_metrics_output_but_not_in_hyperpods_format(tmp_path):
    Path("rules.yaml").write_text(EVERY_WINDOW)
    env = {"STEPRING_RULES": "rules.yaml", "OTEL_METRICS_EXPORTER": "none"}
    with Collector() as ours, Collector() as theirs, ExitStack() as stack:
        (port,) = free_ports(1)  # only now, or a collector could be given it
        scraping = env | theirs.environ | {"STEPRING_METRICS_PORT": str(port)}
        inline = stack.enter_context(start_script(STEADY, "inline", env=env | ours.environ))
        hyperpod = stack.enter_context(start_script(STEADY, "hyperpod", env=scraping))
        assert ours.wait_for(lambda: told(ours, type="mine"))[0]["advice"] == "Carry on."
        wait_until(lambda: listening(port))
        url = f"http://127.0.0.1:{port}"
        wait_until(lambda: scraped(url, "stepring_finding_active", type="mine"))
        assert inline.communicate() == hyperpod.communicate() == ("", "")
        wait_until(lambda: not helpers(tmp_path))
    assert theirs.logs
    assert not theirs.findings


def test_a_bad_rule_is_a_warning_and_the_built_in_rules_go_on():
    Path("rules.yaml").write_text("rules:\n  - {id: broken, when: no_such_metric > 1}\n")
    (port,) = free_ports(1)
    with slow_job({"STEPRING_RULES": "rules.yaml", "STEPRING_METRICS_PORT": str(port)}) as job:
        warning = job.ranks[0].stderr.readline()
        url = f"http://127.0.0.1:{port}"
        wait_until(lambda: scraped(url, "stepring_finding_active", type="straggler"))
        job.finish()
    for part in "rules.yaml", "'broken'", "no_such_metric", "built-in rules", "Training goes on":
        assert part in warning


def test_a_diagnosis_that_fails_is_counted_and_told_and_the_metrics_go_on():
    (port,) = free_ports(1)
    url, env = f"http://127.0.0.1:{port}", {"STEPRING_METRICS_PORT": str(port)}
    with start_script(STEADY, "inline", "stepring.diagnosis._diagnosis", env=env) as trainer:
        wait_until(lambda: listening(port))
        wait_until(lambda: scraped(url, "stepring_diagnosis_failures_total") == [1])
        assert scraped(url, "training_batch_count")[0] > 0
        (warning,) = warnings_in(trainer.communicate()[1])
    assert trainer.returncode == 0
    assert "the live diagnosis failed (ModuleNotFoundError" in warning


@pytest.mark.parametrize("path", ["absent.yaml", "."])
def test_rules_that_are_no_file_raise_at_start(path, tmp_path):
    with pytest.raises(ValueError, match=r"rules \(from code\) names .* not a readable file"):
        stepring.start(rules=path)
    assert list(tmp_path.iterdir()) == []
