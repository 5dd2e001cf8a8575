"""Against real processes and cgroups. Version 2's files are also laid out by hand."""

import contextlib
import os
import threading
import time
from pathlib import Path

import pytest

import stepring
from stepring.devices._cgroups import Group, Hierarchies
from stepring.devices._disks import Disks
from stepring.devices._host import Host
from stepring.devices._source import Rank
from support.confinement import UnavailableError, cgroup
from support.processes import start_script, wait_until

SPIN = """
    import os, select, sys
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    print(flush=True)
    while not select.select([sys.stdin], [], [], 0)[0]:
        pass
"""


@contextlib.contextmanager
def spinning(prefix=()):
    with start_script(SPIN, prefix=prefix) as process:
        process.stdout.readline()
        yield process


@pytest.fixture
def reader():
    def open_reader(pid):
        source = Host(lambda: [Rank(0, pid, {})], 0)
        sources.callback(source.close)
        return lambda: source.read()[0].values

    with contextlib.ExitStack() as sources:
        yield open_reader


def once(read, name, least):
    return wait_until(lambda: (values := read())[name] > least and values)


def test_a_rank_beside_a_rival_waits_about_as_long_as_it_runs_and_a_sleeper_does_not(reader):
    with spinning() as rank, spinning(), start_script("input()") as sleeper:
        values = once(reader(rank.pid), "rank_cpu_run", 0.2)
        assert values["rank_cpu_wait"] > 0.1
        assert values["rank_cpu_cores"] == 1
        assert 0 < values["rank_memory_free"] < values["rank_memory_limit"]
        wait_until(lambda: Path(f"/proc/{sleeper.pid}/stat").read_text().split()[2] == "S")
        read = reader(sleeper.pid)
        read()
        time.sleep(0.05)
        assert read()["rank_cpu_wait"] == read()["rank_storage_wait"] == 0


def test_a_quota_is_given_in_cores_with_the_time_that_it_took(reader):
    try:
        with cgroup("cpu", 0.1) as group, spinning(group.prefix) as rank:
            began = time.monotonic()
            values = once(reader(rank.pid), "rank_cpu_throttled", 0.2)
            assert values["rank_cpu_throttled"] < time.monotonic() - began + 0.1
    except UnavailableError as reason:
        pytest.skip(str(reason))
    assert values["rank_cpu_quota"] == 0.1


def test_the_thread_that_started_the_recorder_is_the_one_that_is_sampled():
    def run_s(recorder):
        recorder.emit("STILL_HERE")
        assert recorder.flush()
        rows = stepring.open_run(recorder.path).report()["rank_usage"]
        return rows[0]["metrics"].get("rank_cpu_run", {}).get("total", 0) if rows else 0

    def train():
        with stepring.start(sample_interval=0.05) as recorder:
            seen.append(wait_until(lambda: sum(range(10**6)) and run_s(recorder) > 0.2))

    seen = []
    thread = threading.Thread(target=train)
    thread.start()
    thread.join()
    assert seen


def test_a_dead_ranks_cgroup_is_still_read_but_not_its_thread(reader):
    with spinning() as rank:
        read = reader(rank.pid)
        assert "rank_cpu_run" in read()
    assert {"rank_cpu_run", "rank_memory_free"} & read().keys() == {"rank_memory_free"}


def test_the_last_reading_has_the_kills_though_they_are_not_due():
    source = Host(lambda: [Rank(0, os.getpid(), {})], 3600)
    turns = source.read, source.read, source.read_all
    assert ["rank_oom_kills" in each()[0].values for each in turns] == [True, False, True]
    source.close()


def lay_out(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def test_version_2_counts_the_limits_of_ancestors_as_far_as_they_are_mounted():
    def counters(count):
        return {
            "c g/job/cpu.stat": f"nr_throttled {count}\nthrottled_usec {count * 900_000}\n",
            "c g/job/step/memory.events": f"oom 9\noom_kill {count}\noom_group_kill 0\n",
            "c g/job/step/task/io.pressure": f"some avg10=0.00 total={count}000\nfull total=1\n",
        }

    lay_out(
        counters(1)
        | {
            "proc/self/mountinfo": "4 3 0:2 /pod c\\040g rw shared:1 - cgroup2 cgroup2 rw\n",
            "proc/7/cgroup": "0::/pod/job/step/task\n",
            "proc/meminfo": "MemTotal: 64000000 kB\nMemAvailable: 60000000 kB\n",
            "c g/cpu.max": "800000 100000\n",
            "c g/job/cpu.max": "125000 50000\n",
            "c g/job/step/cpu.max": "max 100000\n",
            "c g/job/step/memory.max": "max\n",
            "c g/job/memory.max": "8000000000\n",
            "c g/job/memory.current": "7000000000\n",
            "c g/job/memory.stat": "anon 1\ninactive_file 2000000000\nactive_file 1000000000\n",
        }
    )
    group = Group(Hierarchies("proc").place_of(7), "proc")
    assert group.levels() == {"rank_cpu_quota": 2.5, "rank_memory_free": 4, "rank_memory_limit": 8}
    assert not any((group.throttling() | group.rises()).values())
    lay_out(counters(5))
    assert group.throttling() | group.rises() == pytest.approx(
        {"rank_cpu_throttled": 0.2, "rank_oom_kills": 4, "rank_io_pressure": 0.004}
    )


def test_a_kernel_with_none_of_the_files_gives_no_reading():
    lay_out({"proc/7/stat": ""})
    group = Group(Hierarchies("proc").place_of(7), "proc")
    assert group.levels() | group.throttling() | group.rises() == {}


def test_free_space_is_given_again_when_it_is_news_as_for_a_checkpoints_removed_folder():
    source = Disks(lambda: [Rank(0, os.getpid(), {})], os.getcwd())
    (first,) = source.read()
    assert first.values.keys() == {f"rank_disk_free_{each}" for each in ("run", "cwd", "shm")}
    lay_out({"samples/checkpoints": "/dev/shm/removed/step-1"})
    (second,) = source.read()
    assert second.values["rank_disk_free_checkpoint"] == second.values["rank_disk_free_shm"]
