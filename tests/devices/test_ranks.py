"""Against real processes, which do what each line of their input says."""

import os
import types

import psutil
import pytest

from stepring.devices import _new_processes, _ranks
from stepring.devices._ranks import Ranks
from stepring.devices._source import Rank
from support.processes import start_script, wait_until

RANK = """
    import os, signal, sys, threading, time

    def burn(seconds):
        end = time.process_time() + seconds
        while time.process_time() < end:
            pass

    def fork(work):
        done, tell = os.pipe()
        if pid := os.fork():
            os.read(done, 1)
            return pid
        held = work()
        threading.Thread(target=time.sleep, args=(60,), daemon=True).start()
        os.write(tell, b".")
        os.close(alive)
        os.read(parent_gone, 1)
        os._exit(0)

    def end(pid):
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)

    def write():
        with open("written", "wb") as file:
            file.write(bytes(1 << 20))

    parent_gone, alive = os.pipe()
    for line in sys.stdin:
        print(eval(line), flush=True)
"""


class Job:
    def __init__(self, process):
        self.process = process
        self.ranks = [Rank(0, process.pid, {})]
        self.source = Ranks(lambda: self.ranks)
        self.now = 0.0
        self.do("0")

    def do(self, line):
        print(line, file=self.process.stdin, flush=True)
        return self.process.stdout.readline().strip()

    def read(self):
        """By rank. Each call is a second later, so a percentage is hundredths of a second."""
        self.now += 1
        return {int(dict(device.labels)["rank"]): values for device, values in self.source.read()}

    def cpu(self):
        return self.read()[0]["rank_cpu_utilization"]


@pytest.fixture
def job(monkeypatch):
    with start_script(RANK) as process:
        job = Job(process)
        monkeypatch.setattr(_ranks, "time", types.SimpleNamespace(monotonic=lambda: job.now))
        yield job


@pytest.mark.parametrize("probes", [256, 0])
def test_a_childs_cpu_counts_once_as_it_comes_and_goes(job, monkeypatch, probes):
    monkeypatch.setattr(_new_processes, "_MOST_PROBES", probes)
    assert "rank_cpu_utilization" not in job.read()[0]
    child = job.do("fork(lambda: burn(0.15))")
    assert job.cpu() == pytest.approx(15, abs=6)
    job.do(f"end({child}), burn(0.1)")
    assert job.cpu() == pytest.approx(10, abs=6)


def test_a_child_that_lives_between_two_readings_counts(job):
    job.read()
    job.do("end(fork(lambda: burn(0.15)))")
    assert job.cpu() == pytest.approx(15, abs=6)


def test_a_child_that_nobody_waits_for_takes_nothing_away(job):
    child = int(job.do("fork(lambda: burn(0.15))"))
    job.read()
    job.do(f"signal.signal(signal.SIGCHLD, signal.SIG_IGN), os.kill({child}, 9), burn(0.1)")
    wait_until(lambda: not psutil.pid_exists(child))
    assert job.cpu() == pytest.approx(10, abs=6)


def test_a_child_that_becomes_a_rank_is_no_longer_its_parents(job):
    alone = job.read()[0]["rank_memory_used"]
    child = int(job.do("fork(lambda: (burn(0.15), b'x' * 30_000_000))"))
    assert job.read()[0]["rank_memory_used"] > alone + 0.025
    job.ranks.append(Rank(1, child, {}))
    parent, own = (each["rank_memory_used"] for each in job.read().values())
    assert parent < alone + 0.005 < own
    job.do(f"end({child})")
    assert job.cpu() < 8


def test_memory_that_a_fork_shares_counts_once(job):
    job.do("globals().update(big=b'x' * 50_000_000)")
    alone = job.read()[0]["rank_memory_used"]
    job.do("fork(int), fork(lambda: b'y' * 20_000_000)")
    assert alone > 0.05
    assert job.read()[0]["rank_memory_used"] == pytest.approx(alone + 0.02, abs=0.005)


def test_a_childs_writes_count_once(job):
    before = job.read()[0]["rank_write_bytes"]
    child = int(job.do("fork(write)"))
    written = psutil.Process(child).io_counters().write_bytes
    if not written:
        pytest.skip("this file system has no storage behind it")
    assert job.read()[0]["rank_write_bytes"] == before + written
    job.do(f"end({child})")
    assert job.read()[0]["rank_write_bytes"] == before + written


def test_a_childs_calls_count_once_with_what_they_moved(job):
    before = job.read()[0]
    reads = "[os.read(file, 1000) for file in [os.open('/dev/zero', 0)] * 500]"
    child = int(job.do(f"fork(lambda: {reads})"))
    for line in ("0", f"end({child})"):
        job.do(line)
        now = job.read()[0]
        assert 500 <= now["rank_read_calls"] - before["rank_read_calls"] < 520
        assert 500_000 <= now["rank_read_call_bytes"] - before["rank_read_call_bytes"] < 501_000


def test_a_dead_rank_gives_nothing(job):
    assert list(job.read()) == [0]
    job.process.kill()
    job.process.wait()
    assert job.read() == {}


def test_a_process_that_has_taken_over_a_ranks_pid_gives_nothing(job, monkeypatch):
    assert list(job.read()) == [0]
    read_stat = _ranks._read_stat
    monkeypatch.setattr(_ranks, "_read_stat", lambda pid: read_stat(os.getppid()))
    assert job.read() == {}


def test_a_large_family_is_read_less_often(job, monkeypatch):
    monkeypatch.setattr(_ranks, "PROCESSES_A_TURN", 2)
    job.do("fork(int), fork(int)")
    assert [len(job.read()) for _ in range(4)] == [1, 0, 1, 0]
