"""Finding a folder's runs, and remembering them."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import stepring
from stepring.fleet import _cache, _survey, survey
from support.fleet import write_job
from support.journal import spans
from support.processes import run_script, run_stepring, warnings_in


@pytest.fixture
def reads(monkeypatch):
    """`reads()` surveys, and gives the runs that it had to read."""
    names, real = [], _survey.read_run
    monkeypatch.setattr(_survey, "read_run", lambda *args: names.append(args[1]) or real(*args))

    def reads(**options):
        names.clear()
        survey("runs", **options)
        return sorted(names)

    return reads


def states(folder="runs"):
    return [(run.path, run.use, run.state) for run in survey(folder).runs]


def files_in(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_each_use_has_a_row_with_its_reports_figures():
    write_job("runs/job", "ab", slow=1)
    write_job("runs/job", "ac", 100, ends={0: (0.01, "bad batch")})
    printed = json.loads(run_stepring("runs", "runs", "--json").stdout)
    assert printed == json.loads(run_stepring("runs", "runs", "--json").stdout)
    keys = ("run", "use", "uses", "state", "wall_s", "goodput", "net_goodput", "loss_s", "complete")
    for use, row in zip((1, 2), printed["runs"], strict=True):
        report = stepring.open_run("runs/job", use=use).report()
        assert {key: row[key] for key in keys} == {key: report[key] for key in keys}
    hosts = [(each["host"], each["runs"], each["straggler_s"] > 0) for each in printed["hosts"]]
    assert hosts == [("b", 1, True), ("a", 2, False), ("c", 1, False)]
    manual = (Path(__file__).parents[2] / "docs/fleet.md").read_text()
    keys = [*printed, *printed["runs"][0], *printed["hosts"][0]]
    assert [key for key in keys if f"`{key}`" not in manual] == []


def test_runs_are_found_in_nested_folders_and_once_each():
    for start, path in enumerate(["runs/team/a/job", "runs/team/b/job", "runs/top", "elsewhere"]):
        write_job(path, "a", start)
    for link, target in {"latest": "top", "away": "../elsewhere", "loop": ".", "gone": "x"}.items():
        os.symlink(target, f"runs/{link}")
    Path("runs/notes.txt").write_text("no run")
    assert [path for path, *_ in states()] == ["team/a/job", "team/b/job", "top", "away"]
    assert states("runs/top") == [(".", 1, "finished")]


def test_a_damaged_run_is_listed_as_such_and_stops_nothing():
    for start, name in enumerate(["good", "junk", "torn", "empty"]):
        write_job(f"runs/{name}", "ab", start)
    assert {run.damage for run in survey("runs").runs} == {None}
    for segment in Path("runs/junk").rglob("*.seg"):
        segment.write_bytes(b"\xaa" * segment.stat().st_size)
    segment = min(Path("runs/torn").rglob("*.seg"))
    os.truncate(segment, segment.stat().st_size - 9)
    for stream in Path("runs/empty/journal").iterdir():
        shutil.rmtree(stream)
    os.utime("runs/empty/journal", (0, 0))
    Path("runs/odd").mkdir()
    Path("runs/odd/journal").write_text("no folder")

    runs = {run.path: run for run in survey("runs").runs}
    assert {name for name in runs if runs[name].damage} == {"junk", "torn", "empty", "odd"}
    assert {name for name in runs if runs[name].state == "damaged"} == {"junk", "empty", "odd"}
    lines = run_stepring("runs", "runs").stdout.splitlines()
    assert {each.split()[0] for each in lines[1:6] if "damaged" not in each} == {"good"}


def test_a_run_is_read_again_only_if_it_or_what_judges_it_has_changed(reads, monkeypatch):
    for name in "abc":
        write_job(f"runs/{name}", "xy", ends={0: (0.01, None)})
    assert (reads(), reads()) == (["a", "b", "c"], [])
    write_job("runs/b", "xy", 100)
    shutil.rmtree("runs/c")
    assert (reads(), reads()) == (["b"], [])
    assert states() == [("a", 1, "failed"), ("b", 1, "finished")]

    Path("rules.yaml").write_text("window: {steps: 8}")
    assert (reads(rules="rules.yaml"), reads(rules="rules.yaml")) == (["a", "b"], [])
    Path("rules.yaml").write_text("window: {steps: 9}")
    assert reads(rules="rules.yaml") == reads(window=8) == reads() == ["a", "b"]
    monkeypatch.setattr(_cache, "VERSION", "99")
    assert reads() == ["a", "b"]


@pytest.mark.parametrize(
    "spoil",
    [lambda data: data[:-9], lambda data: data.replace(b"finished", b"stopped"), bytes.upper],
)
def test_a_damaged_cache_is_not_believed(spoil, cache, reads):
    write_job("runs/job", "ab")
    whole = survey("runs")
    (file,) = cache.iterdir()
    file.write_bytes(spoil(file.read_bytes()))
    assert survey("runs") == whole
    assert reads() == []


def test_with_nowhere_to_cache_it_warns_and_works(capsys):
    write_job("runs/job", "ab")
    Path("cache").write_text("no folder")
    assert states() == [("job", 1, "finished")]
    assert ["XDG_CACHE_HOME" in each for each in warnings_in(capsys.readouterr().err)] == [True]


def test_callers_at_the_same_time_agree(cache, reads):
    for number in range(8):
        write_job(f"runs/{number}", "ab", slow=1)
    with ThreadPoolExecutor(4) as pool:
        first, *rest = (json.dumps(each.to_json()) for each in pool.map(survey, ["runs"] * 4))
    assert rest == [first] * 3
    assert (len(list(cache.iterdir())), reads()) == (1, [])


def test_a_running_job_is_read_each_time(reads):
    with stepring.start(dir="runs", run="job", flusher="inline") as recorder:
        assert recorder.flush()
        assert states() == [("job", 1, "running")]
        assert reads() == ["job"]
    assert states() == [("job", 1, "finished")]


def test_events_left_in_a_ring_stay_there_and_the_run_is_not_written_to(shm_dir):
    source = """
        import os, signal, stepring
        recorder = stepring.start(dir="runs", run="job", flusher="inline")
        with recorder.span("BATCH"):
            recorder.flush()
        os.kill(os.getpid(), signal.SIGKILL)
    """
    run_script(source, code=-9)
    before, rings = files_in("runs"), os.listdir(shm_dir)
    assert len(survey("runs").runs) == 1
    assert (files_in("runs"), os.listdir(shm_dir)) == (before, rings)
    assert spans("runs/job")  # which saves them
    assert files_in("runs") != before
    assert states() == [("job", 1, "failed")]


def test_names_stay_text_in_a_terminal():
    name = "[red]a\x1b[2J\n" + os.fsdecode(b"\xff")
    for start in range(3):
        write_job(f"runs/{start}", ["good", "[/x]\x1b]0;x\x07"], start, slow=1)
    shutil.copytree("runs/0", f"runs/{name}")
    said = run_stepring("runs", "runs").stdout
    assert all(line.isprintable() for line in said.split("\n"))
    assert r"[red]a\x1b[2J\n\udcff" in said
    assert r"[/x]\x1b]0;x\x07 straggled in 4 of its 4 runs" in said


def test_the_default_folder_is_the_dir_option_and_a_wrong_one_is_explained():
    assert "stepring-runs has no runs" in run_stepring("runs", code=1).stderr
    os.mkdir("stepring-runs")
    assert survey().runs == []
    write_job("stepring-runs/job", "a")
    assert [run.run for run in survey().runs] == ["job"]
