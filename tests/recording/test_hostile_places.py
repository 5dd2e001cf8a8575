"""Containers, scarce shared memory, failing run directories, other users and stepped clocks."""

import json
import os
import shutil
import stat
import textwrap
from pathlib import Path

import pytest

import stepring
from support.journal import events, own_events, spans
from support.processes import (
    helpers,
    json_lines,
    missing,
    require_program,
    run_command,
    run_script,
    start_script,
    wait_until,
    warnings_in,
)

RUN = "stepring-runs/job"
NOBODY = 65534


def unshare(*flags):
    """The prefix that runs a command in namespaces of its own. Its mounts end with it."""
    prefix = [require_program("unshare"), "-Urm", *flags]
    if run_command([*prefix, "true"], code=None).returncode != 0:
        missing("user namespaces are not allowed")
    return prefix


def with_tmpfs(path, options):
    os.makedirs(path, exist_ok=True)
    mount = f'{require_program("mount")} -t tmpfs -o {options} none {path} && exec "$@"'
    return [*unshare(), "sh", "-c", mount, "sh"]


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    """Where scripts fall back to."""
    (tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    return tmp_path / "tmp"


def test_ranks_with_equal_pids_are_told_apart_and_outlive_each_others_container():
    script = """
        import os, stepring

        with stepring.start(run="job", shutdown_timeout=20, sample_interval=0) as recorder:
            print(os.getpid(), flush=True)
            input()
            for _ in range(10):
                with recorder.span("BATCH"):
                    pass
    """
    prefix = unshare("-pf", "--mount-proc", "--kill-child")
    ranks = []
    try:
        for rank in range(2):  # in turn, so that the helper lives and dies in the first container
            ranks.append(start_script(script, env={"RANK": str(rank)}, prefix=prefix))
            assert ranks[-1].stdout.readline() == "1\n"
        assert [rank.communicate("\n", timeout=60) for rank in ranks] == [("", "")] * 2
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    report = stepring.open_run(RUN).report()
    assert (report["state"], report["attempts"], report["faults"]) == ("finished", 1, [])
    assert [(row["rank"], row["count"]) for row in report["spans"]] == [(0, 10), (1, 10)]


@pytest.mark.parametrize("trouble", ["size=1m", "ro", "missing"])
def test_without_room_in_shared_memory_the_ring_goes_elsewhere(trouble, temporary, tmp_path):
    result = run_script(
        """
        import multiprocessing, stepring

        def work(recorder):
            for _ in range(300_000):  # touches every page of the ring
                recorder.emit("EVENT")

        if __name__ == "__main__":
            with stepring.start(run="job", on_full="wait") as recorder:
                work(recorder)
                worker = multiprocessing.get_context("spawn").Process(target=work, args=(recorder,))
                worker.start()
                worker.join()
        """,
        prefix=() if trouble == "missing" else with_tmpfs("shm", trouble),
        env={"STEPRING_SHM_DIR": "shm"},
    )
    (warning,) = result.stderr.splitlines()
    assert f"so it is in {temporary}" in warning
    assert stepring.open_run(RUN).report()["events"]["recorded"] == 2 * 300_002
    wait_until(lambda: not helpers(tmp_path))
    assert os.listdir(temporary) == []


def test_a_read_only_run_directory_is_replaced_by_a_private_one(temporary):
    result = run_script(
        "import stepring; stepring.start(run='job').emit('EVENT')",
        prefix=with_tmpfs("stepring-runs", "ro"),
    )
    (warning,) = result.stderr.splitlines()
    (path,) = temporary.glob("*/job")
    assert str(path) in warning
    assert stat.S_IMODE(path.parent.stat().st_mode) == 0o700
    assert [event["event"] for event in own_events(path)] == ["EVENT"]


@pytest.mark.parametrize("options", [{}, {"on_full": "wait"}, {"flusher": "inline"}], ids=str)
def test_a_full_disk_costs_only_counted_events_and_one_warning(options):
    result = run_script(
        """
        import json, subprocess, sys, time, stepring

        with stepring.start(run="job", ring_mb=1, **json.loads(sys.argv[1])) as recorder:
            try:
                with open("stepring-runs/ballast", "wb") as file:
                    file.write(bytes(1 << 20))
            except OSError:
                pass
            recorder.emit("LARGE", text="x" * 8000)
            assert not recorder.flush()
            for _ in range(100_000):
                recorder.emit("EVENT")
        subprocess.run(["mount", "-o", "remount,size=64m", "stepring-runs"], check=True)
        deadline = time.monotonic() + 20
        while (report := stepring.open_run(recorder.path).report())["state"] != "finished":
            assert time.monotonic() < deadline, report
            time.sleep(0.05)
        print(json.dumps(report["events"]))
        """,
        json.dumps(options),
        prefix=with_tmpfs("stepring-runs", "size=256k"),
    )
    (warning,) = result.stderr.splitlines()
    assert "No space left on device" in warning
    counts = json.loads(result.stdout)
    assert counts["dropped"] > 0
    assert counts["recorded"] + counts["dropped"] == 100_003
    assert counts["missing"] == counts["skipped_bytes"] == 0


WITHOUT_ROOM = """
    import json, os, subprocess, sys, time, stepring

    JOB = '''
    import os, sys, stepring
    with stepring.start(run="job") as recorder:
        for _ in range(int(sys.argv[1])):
            if (pid := os.fork()) == 0:
                recorder.emit("LOADED")
                recorder.close()
                os._exit(0)
            os.waitpid(pid, 0)
        for _ in range(int(sys.argv[2])):
            recorder.emit("EVENT")
    '''

    def mount(path, options):
        os.makedirs(path, exist_ok=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", options, "none", path], check=True)

    def job(workers, events, **env):
        command = [sys.executable, "-c", JOB, str(workers), str(events)]
        subprocess.run(command, env=os.environ | env, check=True)
        while any(name.endswith(".hub") for name in os.listdir("shm") + os.listdir("tmp")):
            time.sleep(0.01)

    def show():
        report, shm = stepring.open_run("stepring-runs/job").report(), os.statvfs("shm")
        used = (shm.f_blocks - shm.f_bfree) * shm.f_frsize
        print(json.dumps({"complete": report["complete"], "shm": used, **report["events"]}))

    def make_room():
        subprocess.run(["mount", "-o", "remount,size=64m,nr_inodes=999", "stepring-runs"])

    os.environ |= {"STEPRING_SHM_DIR": "shm", "STEPRING_RING_MB": "1"}
    mount("stepring-runs", sys.argv[1])
    os.makedirs("stepring-runs/job/journal")
    with open("stepring-runs/ballast", "wb") as file:
        file.write(bytes(4096))
"""
# A disk with no inode left cannot even take an empty file.
FULL_DISKS = ["size=4k", "size=4k,nr_inodes=4"]


def without_room(disk, script):
    """What `show()` printed."""
    source = textwrap.dedent(WITHOUT_ROOM) + textwrap.dedent(script)
    return json_lines(run_script(source, disk, prefix=unshare()).stdout)


@pytest.mark.parametrize("disk", FULL_DISKS)
def test_on_a_full_disk_ended_processes_hold_bounded_memory_and_all_is_counted(disk, temporary):
    small, over, saved = without_room(
        disk,
        """
        mount("shm", "size=4m")
        job(3, 10)
        show()
        job(0, 40_000)  # 640 KB, of which the bound has room for one
        job(0, 40_000)
        show()
        make_room()
        show()
        """,
    )
    assert (small["complete"], small["recorded"], small["missing"]) == (False, 0, 21)
    assert small["shm"] < 4 * 50_000
    assert (over["missing"], over["shm"] <= 1 << 20) == (21 + 2 * 40_002, True)
    assert (saved["complete"], saved["missing"], saved["shm"]) == (False, 40_002, 0)
    assert saved["recorded"] == 21 + 40_002


@pytest.mark.parametrize("disk", FULL_DISKS)
def test_a_ring_that_was_spilled_is_saved_by_the_report(disk, temporary):
    # With a note in the run directory, the report need not share the job's temporary directory.
    elsewhere = "" if "inodes" in disk else "os.environ['TMPDIR'] = os.getcwd()"
    waiting, saved = without_room(
        disk,
        f"""
        mount("shm", "size=1m")
        job(0, 10)
        {elsewhere}
        show()
        make_room()
        show()
        """,
    )
    assert (waiting["complete"], waiting["missing"]) == (False, 12)
    assert (saved["complete"], saved["recorded"], os.listdir(temporary)) == (True, 12, [])


SLOW_WRITES = """
#define _GNU_SOURCE
#include <sys/syscall.h>
#include <unistd.h>

ssize_t pwrite(int file, const void* data, size_t size, off_t at) {
  while (access(HOLD, F_OK) == 0) usleep(1000);
  return syscall(SYS_pwrite64, file, data, size, at);
}
ssize_t pwrite64(int file, const void* data, size_t size, off64_t at) {
  return pwrite(file, data, size, at);
}
"""


@pytest.mark.parametrize("flusher", ["process", "inline"])
def test_a_stalled_file_system_holds_up_no_step(flusher, tmp_path):
    Path("slow.c").write_text(SLOW_WRITES)
    hold = f'-DHOLD="{tmp_path / "hold"}"'
    run_command([require_program("cc"), "-shared", "-fPIC", hold, "-o", "slow.so", "slow.c"])
    result = run_script(
        """
        import os, stepring

        with stepring.start(run="job", ring_mb=1, shutdown_timeout=20) as recorder:
            open("hold", "x").close()
            for _ in range(100_000):
                recorder.emit("EVENT")
            assert not recorder.flush(0.05)
            os.unlink("hold")
        """,
        env={"LD_PRELOAD": str(tmp_path / "slow.so"), "STEPRING_FLUSHER": flusher},
    )
    (warning,) = result.stderr.splitlines()
    assert "events are being dropped" in warning
    counts = stepring.open_run(RUN).report()["events"]
    assert counts["dropped"] > 0
    assert counts["recorded"] + counts["dropped"] == 100_002


STALLED_SYNC = """
#include <errno.h>
#include <unistd.h>

int fdatasync(int file) {
  while (access(HOLD, F_OK) == 0) usleep(1000);
  errno = EDQUOT;
  return -1;
}
"""


def test_a_stalled_sync_holds_up_no_event_and_its_failure_is_told(tmp_path):
    Path("slow.c").write_text(STALLED_SYNC)
    hold = f'-DHOLD="{tmp_path / "hold"}"'
    run_command([require_program("cc"), "-shared", "-fPIC", hold, "-o", "slow.so", "slow.c"])
    rank = start_script(
        """
        import os, stepring

        open("hold", "x").close()
        with stepring.start(run="job", max_journal_mb=2, shutdown_timeout=20) as recorder:
            for _ in range(50):  # three segments
                recorder.emit("EVENT", text="x" * 7000)
            assert recorder.flush()
            os.unlink("hold")
            input()
            open("hold", "x").close()
        os.unlink("hold")
        """,
        env={"LD_PRELOAD": str(tmp_path / "slow.so")},
    )
    assert "Disk quota exceeded" in rank.stderr.readline()
    assert (rank.communicate("\n", timeout=60), rank.returncode) == (("", ""), 0)
    wait_until(lambda: not helpers(tmp_path))
    assert stepring.open_run(RUN).report()["complete"]

    last = max(Path(RUN).glob("journal/*/*.seg"))
    last.write_bytes(b"")  # as it may be once the kernel has dropped what it could not write
    counts = stepring.open_run(RUN).report()["events"]
    assert (counts["missing"] > 0, counts["recorded"] + counts["missing"]) == (True, 52)


@pytest.mark.parametrize("flusher", ["process", "inline"])
def test_a_deleted_run_directory_comes_back_and_counts_what_went(flusher, capfd):
    with stepring.start(flusher=flusher) as recorder:
        for step in range(200):
            if step == 100:
                assert recorder.flush()
                shutil.rmtree("stepring-runs")
            with recorder.span("MINE", step):
                pass
    (warning,) = capfd.readouterr().err.splitlines()
    assert "was deleted" in warning
    assert spans(recorder.path) == [("MINE", step, "ok") for step in range(100, 200)]
    report = stepring.open_run(recorder.path).report()
    assert (report["events"]["missing"], report["complete"]) == (201, False)
    assert report["state"] == "finished"


def test_a_deleted_working_directory_does_not_stop_the_start(temporary):
    result = run_script(
        """
        import os, sys, stepring

        sys.path.append("relative")
        os.mkdir("gone")
        os.chdir("gone")
        os.rmdir("../gone")
        stepring.start(run="job").emit("EVENT")
        """
    )
    (warning,) = result.stderr.splitlines()
    (path,) = temporary.glob("*/job")
    assert str(path) in warning
    assert [event["event"] for event in own_events(path)] == ["EVENT"]


def require_root():
    if os.geteuid() != 0:
        missing("acting as another user needs root")


def as_nobody(*command):
    require_root()
    ids = [f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
    return run_command([require_program("setpriv"), *ids, *command], code=None)


def test_another_user_can_neither_read_nor_write_rings_and_hubs(shm_dir):
    shm_dir.chmod(0o1777)
    umask = os.umask(0)
    try:
        with stepring.start():
            files = sorted(shm_dir.iterdir(), key=lambda file: file.suffix)
            assert [file.suffix for file in files] == [".hub", ".ring"]
            for file in files:
                assert as_nobody("test", "-e", file).returncode == 0
                assert as_nobody("test", "-r", file).returncode == 1
                assert as_nobody("test", "-w", file).returncode == 1
    finally:
        os.umask(umask)


def test_another_users_ring_is_never_drained(shm_dir):
    require_root()
    script = """
        import os, stepring

        stepring.start(run="job", flusher="inline").emit("EVENT")
        os._exit(0)  # with its flusher, so that the ring stays
    """
    run_script(script)
    shutil.rmtree(f"{RUN}/journal")
    os.mkdir(f"{RUN}/journal")
    (ring,) = shm_dir.glob("*.ring")
    os.chown(ring, NOBODY, NOBODY)
    stepring.open_run(RUN).report()
    assert ring.exists()
    assert events(RUN) == []

    os.chown(ring, 0, 0)  # which shows that only its owner kept it out
    stepring.open_run(RUN).report()
    assert not ring.exists()


@pytest.mark.parametrize("plant", [("touch",), ("mkfifo",), ("mkdir",), ("ln", "-s")], ids=str)
def test_a_planted_hub_is_neither_used_nor_changed(plant, shm_dir, temporary, tmp_path):
    shm_dir.chmod(0o1777)
    with stepring.start(run="job"):
        (hub,) = shm_dir.glob("*.hub")
    wait_until(lambda: not helpers(tmp_path))
    victim = tmp_path / "victim"
    victim.touch(0o600)
    assert as_nobody(*plant, *([victim] if "ln" in plant else []), hub).returncode == 0
    planted = hub.lstat()
    try:
        result = run_script("import stepring; stepring.start(run='job').emit('EVENT')")
        after = hub.lstat()
    finally:
        hub.rmdir() if "mkdir" in plant else hub.unlink()
    assert (after.st_ino, after.st_size) == (planted.st_ino, planted.st_size)
    assert victim.read_bytes() == b""
    assert len(warnings_in(result.stderr)) == 1
    assert [event["event"] for event in own_events(RUN)] == ["EVENT"]


@pytest.mark.parametrize("jump", [3600, -3600])
def test_a_step_of_the_wall_clock_changes_no_duration(jump, tmp_path):
    Path("offset").write_text("+0")
    faketime = [require_program("faketime"), "-m", "--exclude-monotonic", "-f", "+0"]
    result = run_script(
        """
        import os, sys, time, stepring

        began, wall = time.monotonic(), time.time()
        with stepring.start(run="job") as recorder:
            with recorder.span("BATCH"):
                with open("next", "w") as file:
                    file.write(f"{int(sys.argv[1]):+}")
                os.replace("next", "offset")
                assert recorder.flush()
            with recorder.span("BATCH"):
                if (pid := os.fork()) == 0:  # its ring is dated by the new clock
                    with recorder.span("DECODE"):
                        pass
                    os._exit(0)
                os.waitpid(pid, 0)
        print(time.monotonic() - began, time.time() - wall)
        """,
        str(jump),
        prefix=[*faketime, "env", "-u", "FAKETIME"],
        env={"FAKETIME_TIMESTAMP_FILE": str(tmp_path / "offset"), "FAKETIME_NO_CACHE": "1"},
    )
    elapsed, by_the_wall = map(float, result.stdout.split())
    assert by_the_wall - elapsed == pytest.approx(jump, abs=60)
    run = stepring.open_run(RUN)
    table, report = run.spans(), run.report()
    assert sorted(table["name"]) == ["BATCH", "BATCH", "DECODE"]
    assert all(0 <= duration <= elapsed * 1e9 for duration in table["duration_ns"])
    assert table["start_ns"].max() - table["start_ns"].min() <= (elapsed + 1) * 1e9
    assert 0 < report["wall_s"] <= elapsed + 1
    assert (report["state"], report["events"]["out_of_order"], result.stderr) == ("finished", 0, "")
