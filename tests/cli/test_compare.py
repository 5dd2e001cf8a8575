import json

import pytest
from rich.console import Console

from stepring.live._follower import follow
from stepring.model.report._json import to_json
from stepring.report._compare import compare_runs
from stepring.views._compare import render_comparison
from support.jobs import Script
from support.processes import run_stepring


def job(path, data=(0.01,), steps=60, startup=1, pause=0, span="FORWARD", outcome="finished"):
    """Ranks in lockstep, each with its own wait for input. The rest of a step is 90 ms."""
    for rank, own in enumerate(data):
        with Script(path, 0, rank) as script:
            now = startup
            for step in range(steps):
                now += pause * (step == 30)
                end = now + max(data) + 0.09
                script.span("DATA", now, now + own, step)
                script.emit(now + own, "BATCH_START", step)
                script.span(span, now + own, now + own + 0.03, step)
                script.span("BACKWARD", now + own + 0.03, end, step)
                script.emit(end, "BATCH_END")
                now = end
            script.end(now, outcome)
    return path


def compare(a, b, fail_over=None):
    return compare_runs(follow(a), follow(b), fail_over)


def shown(comparison):
    console = Console(width=80)
    with console.capture() as captured:
        console.print(render_comparison(comparison))
    return captured.get()


def test_the_verdict_names_the_phase_that_changed_in_either_direction():
    slower = compare(job("a"), job("b", data=[0.06]))
    assert slower.verdict == (
        "B's steps take 50% more time: 150 ms against 100 ms. DATA grew by 50 ms."
    )
    assert slower.b.phase_s["DATA"] == pytest.approx(0.06)
    assert slower.b.steps_per_s == pytest.approx(6)
    assert [each.type for each in slower.findings_came] == ["input_bound"]
    assert (slower.warnings, slower.passed) == ((), None)
    faster = compare("b", "a")
    assert faster.verdict.endswith("33% less time: 100 ms against 150 ms. DATA shrank by 50 ms.")
    assert faster.findings_went == slower.findings_came


def test_a_stragglers_delay_is_put_where_it_was_spent_and_not_where_others_waited():
    comparison = compare(job("a", data=[0.01] * 4), job("b", data=[0.01, 0.01, 0.05, 0.01]))
    assert comparison.verdict.endswith("DATA grew by 40 ms.")
    assert comparison.b.phase_s["BACKWARD"] == pytest.approx(0.06)
    assert ("straggler", 2) in [(f.type, f.rank) for f in comparison.findings_came]


def test_the_gate_counts_a_pause_but_not_start_up_or_length():
    longer = compare(job("a"), job("b", steps=120, startup=50), fail_over=0)
    assert (longer.passed, longer.phase) == (True, None)
    assert "Where the time went, per step" in shown(longer)
    paused = compare("a", job("c", pause=2), fail_over=20)
    assert paused.b.step_median_s == pytest.approx(0.1)
    assert (paused.passed, paused.phase) == (False, "BETWEEN")
    assert "Where the time went, per step" not in shown(paused)


def test_the_exit_code_is_the_gate():
    job("a"), job("b", data=[0.02])
    at_the_limit = json.loads(run_stepring("compare", "a", "b", "--fail-over=10%", "--json").stdout)
    assert at_the_limit == to_json(compare("a", "b", fail_over=10))
    assert (at_the_limit["schema"], at_the_limit["passed"]) == ("stepring.compare/1", True)
    output = run_stepring("compare", "a", "b", "--fail-over", "9.9", code=1).stdout
    assert "Failed: the mean step changed by +10.00%, and the limit is +9.9%." in output
    refused = run_stepring("compare", "a", "nowhere", "--fail-over", "5", code=2)
    assert refused.stdout == ""
    assert "nowhere is not a run directory" in refused.stderr


@pytest.mark.parametrize(
    ("steps", "limit", "cause"),
    [(0, 5, "b cannot be judged: it has no batches"), (2, 5, "only 2"), (9, float("nan"), "nan")],
)
def test_what_cannot_be_judged_is_refused(steps, limit, cause):
    with pytest.raises(ValueError, match=cause):
        compare(job("a"), job("b", steps=steps), fail_over=limit)


def test_it_warns_of_what_makes_the_comparison_doubtful(tmp_path):
    job("b", data=[0.01] * 2, steps=10, outcome="failed")
    with next((tmp_path / "b").glob("journal/*/*.seg")).open("ab") as segment:
        segment.write(b"torn" * 20)
    warnings = " ".join(compare(job("a"), "b").warnings)
    for doubt in ("1 rank and B has 2", "B's record is incomplete", "is failed", "only 7 steps"):
        assert doubt in warnings


def test_names_stay_text():
    output = shown(compare(job("[red]a"), job("b\x1b[2J", span="[bold]\x1b[2J")))
    assert "[red]a" in output
    assert r"b\x1b[2J" in output
    assert "\x1b" not in output


def test_a_share_changes_by_points_and_what_grew_from_nothing_by_no_percentage():
    lines = shown(compare(job("a", startup=0.001), job("b", startup=6))).splitlines()
    rows = {line.split()[0]: line.split() for line in lines if line.strip()}
    assert rows["Net"][2:] == ["90%", "45%", "-45.0", "points"]
    assert rows["startup"][-2:] == ["+6", "s"]
