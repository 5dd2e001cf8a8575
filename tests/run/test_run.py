import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import stepring
from support.jobs import Script
from support.journal import events
from support.processes import run_script

GOLDEN = Path(__file__).parent.parent / "golden"


def record(run, steps, first=None):
    with stepring.start(run=run, flusher="inline", on_full="wait") as recorder:
        if first is not None:
            recorder.step = first
        for _ in range(steps):
            with recorder.span("BATCH"):
                pass
    return recorder.path


def test_the_default_run_is_the_latest():
    for name in ("b", "c", "a"):
        record(name, 1)
    assert stepring.open_run().report()["run"] == "a"


@pytest.mark.parametrize(("steps", "error"), [(100, 0), (5000, 0.008)])
def test_span_totals_agree_with_the_spans_over_several_attempts(steps, error):
    record("job", steps, 0)
    run = stepring.open_run(record("job", steps, steps))
    report, durations = run.report(), run.spans()["duration_ns"] / 1e9
    (row,) = report["spans"]
    assert (report["attempts"], row["count"]) == (2, 2 * steps)
    assert row["total_s"] == pytest.approx(durations.sum())
    expected = np.quantile(durations, [0.5, 0.99], method="inverted_cdf")
    assert [row["p50_s"], row["p99_s"]] == pytest.approx(expected, rel=error + 1e-9)


def test_a_name_used_again_shows_its_latest_job():
    record("job", 3)
    path = record("job", 5)
    latest, earlier = stepring.open_run(path).report(), stepring.open_run(path, use=1).report()
    assert (latest["use"], latest["uses"], latest["attempts"]) == (2, 2, 1)
    assert (earlier["spans"][0]["count"], latest["spans"][0]["count"]) == (3, 5)
    with pytest.raises(stepring.RunError, match="uses 1 to 2"):
        stepring.open_run(path, use=3).report()


def test_an_open_run_keeps_up_with_its_writer():
    with stepring.start() as recorder:
        run = stepring.open_run(recorder.path)
        for count in (2, 3):
            recorder.emit("E")
            assert recorder.flush()
            assert run.report()["events"]["recorded"] == count


@pytest.mark.parametrize("golden", sorted(GOLDEN.glob("v*")), ids=lambda path: path.name)
def test_a_run_of_each_released_format_opens_whole(golden, tmp_path):
    path = shutil.copytree(golden / "run", tmp_path / "run")
    expected = json.loads((golden / "expected.json").read_text())
    assert holds(stepring.open_run(path).report(), expected["report"])
    assert holds(events(path), expected["events"])


def holds(actual, expected):
    """Equality, except that a later release may add keys."""
    if isinstance(expected, dict):
        return all(holds(actual[key], value) for key, value in expected.items())
    if isinstance(expected, list):
        return all(holds(*pair) for pair in zip(actual, expected, strict=True))
    assert actual == expected
    return True


def test_a_run_of_more_processes_than_there_are_descriptors_opens():
    for rank in range(200):
        with Script("big", 0, rank) as process:
            process.end(1)
    script = """
        import resource, stepring
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        print(len(stepring.open_run("big").report()["ranks"]))
        """
    assert run_script(script).stdout == "200\n"


def test_threads_can_share_an_open_run():
    run = stepring.open_run(record("job", 200_000))
    with ThreadPoolExecutor(4) as pool:
        reports = list(pool.map(lambda _: run.report(), range(4)))
    assert reports == [stepring.open_run().report()] * 4
