"""A cause needs evidence. The first tests are of real jobs, and the rest of scripted ones."""

import sys
import textwrap
from pathlib import Path

import pytest

import stepring
from support.confinement import UnavailableError, cgroup, small_disk
from support.jobs import Script
from support.processes import helpers, run_script, run_stepring, wait_until
from support.samples import Meter, on, restarted_job

JOB = """
    import glob, itertools, os, sys, time, stepring
    kept = []
    with stepring.start(run="job", sample_interval=0.1) as recorder:
        while not glob.glob(f"{recorder.path}/samples/journal/*"):
            time.sleep(0.02)
        for step in itertools.count():
            with recorder.span("BATCH"):
                time.sleep(0.02)
                exec(sys.argv[1])
"""
SAVING = """
    import glob, itertools, time, stepring, torch
    model = torch.nn.Linear(500, 500)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step, batch in enumerate(torch.utils.data.DataLoader(torch.ones(10_000, 500))):
        model(batch).sum().backward()
        optimizer.step()
        time.sleep(0.05)
        if glob.glob("**/samples/journal/*", recursive=True):
            torch.save(model.state_dict(), f"small/{step}.pt")
"""


def report_of(*job, **options):
    run_script(*job, code=None, **options)
    wait_until(lambda: not helpers(Path.cwd()))
    (journal,) = Path.cwd().glob("*/*/journal")
    return stepring.open_run(journal.parent).report()


def test_a_leak_is_foreseen_and_its_kill_is_put_down_to_memory():
    try:
        with cgroup("memory", 200 << 20) as group:
            report = report_of(JOB, "kept.append(b'x' * 1_000_000)", prefix=group.prefix)
    except UnavailableError as reason:
        pytest.skip(str(reason))
    (fault,) = report["faults"]
    assert (fault["kind"], fault["cause"]) == ("killed", "out_of_memory")
    assert "the limit was 210 MB" in fault["advice"]
    (growth,) = (each for each in report["findings"] if each["type"] == "memory_growth")
    assert growth["evidence"]["limit_step"] == pytest.approx(fault["step"], rel=0.15)


@pytest.mark.parametrize(
    ("end", "kind", "cause"),
    [
        ("os.kill(os.getpid(), 9)", "killed", None),
        ("bytearray(1 << 60)", "exception", "out_of_memory"),
        ("os.write(os.open('/dev/full', os.O_WRONLY), b'x')", "exception", "disk_full"),
        ("'No space left on device' / 0", "exception", None),
    ],
)
def test_a_real_end(end, kind, cause):
    (fault,) = report_of(JOB, f"step == 10 and {end}")["faults"]
    assert (fault["kind"], fault["cause"], bool(fault["advice"])) == (kind, cause, bool(cause))


def test_a_full_disk_is_named():
    try:
        prefix = small_disk("small", 4)
    except UnavailableError as reason:
        pytest.skip(str(reason))
    filling = "step or os.chdir('small'); open(str(step), 'wb', 0).write(bytes(300_000))"
    (fault,) = report_of(JOB, filling, prefix=prefix)["faults"]
    assert "had 0 MB left" in run_stepring("report", env={"COLUMNS": "400"}).stdout
    assert fault["advice"].startswith("The working directory's disk had 0 MB left.")


@pytest.mark.stress
def test_torchs_failure_to_save_on_a_full_disk_names_the_disk():
    pytest.importorskip("torch")
    try:
        prefix = small_disk("small", 4)
    except UnavailableError as reason:
        pytest.skip(str(reason))
    Path("saving.py").write_text(textwrap.dedent(SAVING))
    command = [sys.executable, "-m", "stepring", "run", sys.executable, "saving.py"]
    (fault,) = report_of(f"import os; os.execv({sys.executable!r}, {command})", prefix=prefix)[
        "faults"
    ]
    assert fault["cause"] == "disk_full"
    assert fault["advice"].startswith("The checkpoints' disk had 0 MB left.")


def scripted(error, trace="", **readings):
    """A rank that ends at 20.5 s. Each reading is a function of the time."""
    with Script("run", 0, **on("a", 0)) as process:
        process.batches(0, *range(21))
        if error is None:
            process.emit(20.5, "PROCESS_LOST")
        else:
            words = zip(
                ("type", "message", "stacktrace"), (*error.split(": ", 1), trace), strict=True
            )
            raised = {f"exception.{key}": text for key, text in words}
            process.emit(20.5, "PROCESS_END", **raised, **{"stepring.outcome": "failed"})
    with Meter("run") as meter:
        for at in range(22):
            for name, value in readings.items():
                (meter.rank if name.startswith("rank") else meter.gpu)(at, **{name: value(at)})
    (fault,) = stepring.open_run("run").report()["faults"]
    return fault["cause"]


def rises_at(second, to=1):
    return lambda at: to * (at >= second)


def gone(at):
    return 0 if at > 19 else 5


WORKER = "RuntimeError: DataLoader worker (pid 7) is killed by signal: "
SAVE = "RuntimeError: [enforce fail at inline_container.cc:603] . unexpected pos 704 vs 598"


@pytest.mark.parametrize(
    ("error", "readings", "cause"),
    [
        (None, {"rank_oom_kills": rises_at(21)}, "out_of_memory"),
        (None, {"rank_oom_kills": rises_at(17)}, None),
        (None, {"rank_memory_free": gone, "rank_disk_free_cwd": gone}, None),
        ("ValueError: no", {"rank_oom_kills": rises_at(21), "rank_disk_free_cwd": gone}, None),
        (WORKER + "Killed.", {"rank_oom_kills": rises_at(19)}, "out_of_memory"),
        (WORKER + "Killed.", {"rank_oom_kills": rises_at(0)}, None),
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate", {}, "out_of_memory"),
        ("OSError: [Errno 122] Disk quota exceeded", {}, "disk_full"),
        ("OSError: [Errno 28] inotify watch limit reached", {}, None),
        (SAVE, {"rank_disk_free_cwd": gone}, "disk_full"),
        (SAVE, {"rank_disk_free_cwd": gone, "rank_disk_free_checkpoint": rises_at(0)}, None),
        (SAVE, {}, None),
        (WORKER + "Bus error.", {"rank_disk_free_shm": gone}, "disk_full"),
        (WORKER + "Bus error.", {"rank_disk_free_cwd": gone}, None),
        ("RuntimeError: CUDA error", {"nvidia_xid_errors": rises_at(20, 79)}, "xid"),
        ("RuntimeError: CUDA error", {"nvidia_xid_errors": rises_at(0, 79)}, None),
        (None, {"nvidia_xid_errors": rises_at(21, 45)}, None),
        (None, {"amd_ecc_uncorrectable": rises_at(20)}, "ecc"),
    ],
)
def test_a_scripted_end(error, readings, cause):
    assert scripted(error, **readings) == cause


@pytest.mark.parametrize(
    ("link", "cause"),
    [
        ("The above exception was the direct cause of the following exception:", "out_of_memory"),
        ("During handling of the above exception, another exception occurred:", None),
    ],
)
def test_an_earlier_exception_counts_only_if_it_was_the_cause(link, cause):
    assert scripted("KeyError: 1", f"MemoryError\n\n{link}\n\nKeyError: 1\n") == cause


def test_an_xid_before_a_restart_is_named():
    restarted_job("run")
    (fault,) = stepring.open_run("run").report()["faults"]
    assert (fault["rank"], fault["cause"]) == (0, "xid")
    assert "XID 79" in fault["advice"]
