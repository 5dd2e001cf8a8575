import json

import pytest

import stepring
from support.processes import run_stepring


def test_the_demo_trains_on_two_ranks_and_prints_its_report():
    output = run_stepring("demo").stdout
    report = json.loads(run_stepring("report", "--json").stdout)
    assert report == stepring.open_run().report()
    assert (report["state"], report["ranks"]) == ("finished", [0, 1])
    (fault,) = report["faults"]
    assert fault.items() >= {"kind": "killed", "rank": 1, "step": 215, "lost_steps": 55}.items()
    slow = {(each["type"], each["rank"], each["phase"]) for each in report["findings"]}
    assert ("straggler", 1, "DATA") in slow
    sections = [report["run"] + " ", "Net good", "Why", "Next", "Where the time", "Faults", "Ranks"]
    assert sorted(sections, key=output.index) == sections
    assert "too little evidence" in " ".join(output.split())
    assert "The record is complete" in output


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("nowhere", "no such directory"),
        ("file", "is a file"),
        (".", "no journal"),
        (None, "no run"),
    ],
)
def test_a_path_that_is_not_a_run_gets_one_line(argument, cause, tmp_path):
    (tmp_path / "file").touch()
    result = run_stepring("report", *([argument] if argument else []), code=1)
    (line,) = result.stderr.splitlines()
    assert cause in line
    assert result.stdout == ""


def test_the_directory_above_a_run_points_to_it():
    stepring.start(run="job").close()
    assert "stepring-runs/job?" in run_stepring("report", "stepring-runs", code=1).stderr


def test_names_stay_text_in_a_terminal():
    with stepring.start(run="[red]job") as recorder, recorder.span("[bold]\x1b[2J:smile:"):
        pass
    output = run_stepring("report").stdout
    assert "[red]job" in output
    assert r"[bold]\x1b[2J:smile:" in output
    assert "\x1b" not in output
