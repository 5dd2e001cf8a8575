"""Runs of so many ranks that threads read them, and that no work may grow with their square."""

import os

import pytest

import stepring
from stepring import _core
from stepring.live._follower import Follower
from stepring.run import RunError, Samples, _clocks, _samples
from support.jobs import T0, Script
from support.samples import Meter

RANKS = 96


def write_job(path):
    """Ranks meet new span names and texts in different orders, and more than there are columns."""
    for rank in range(RANKS):
        with Script(path, 0, rank, **{"host.name": f"node-{rank // 8}"}) as script:
            for step in range(50):
                loaded = step + (0.5 if rank == 70 else 0.1)
                script.span("DATA", step, loaded)
                script.emit(loaded, "BATCH_START", step)
                script.span(f"OWN{(rank * 5 + step) % (2 + step // 4)}", loaded, loaded + 0.01)
                script.emit(loaded + 0.01, "COMPILE_START", function=f"f{rank * step % 31}")
                script.emit(loaded + 0.02, "COMPILE_END")
                script.span("BACKWARD", loaded + 0.2, step + 1)
                script.emit(step + 1, "BATCH_END")
                script.appender.commit()
            script.end(50)


def read(path, monkeypatch, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(cores)))
    tables = []
    report = Follower(os.fspath(path)).report(lambda window: tables.append(window.table))
    return report, [(t.phases, t.operations.texts, t.seconds.tobytes()) for t in tables]


def test_threads_give_the_report_and_the_tables_of_one(tmp_path, monkeypatch):
    write_job(tmp_path)
    report, tables = read(tmp_path, monkeypatch, 1)
    assert (report.findings[0].rank, len(tables)) == (70, 2)
    assert read(tmp_path, monkeypatch, 4) == (report, tables)


def test_a_stream_that_a_thread_cannot_read_is_an_error_until_it_can(tmp_path, monkeypatch):
    write_job(tmp_path)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    whole, run = stepring.open_run(tmp_path).report(), stepring.open_run(tmp_path)
    loop = tmp_path / "journal" / _core.list_streams(str(tmp_path))[50] / "00000001.seg"
    loop.symlink_to(loop)
    with pytest.raises(RunError, match="00000001"):
        run.report()
    loop.unlink()
    assert run.report() == whole


def test_hosts_with_no_step_are_not_each_compared_with_each(tmp_path, monkeypatch):
    for rank in range(RANKS):
        with Script(tmp_path, 0, rank, **{"host.name": f"node-{rank}"}) as script:
            script.end(5)
    looks, partners = [], _clocks._partners
    monkeypatch.setattr(_clocks, "_partners", lambda *both: looks.append(1) or partners(*both))
    assert len(stepring.open_run(tmp_path).report()["ranks"]) == RANKS
    assert len(looks) <= RANKS


def test_samples_are_listed_again_only_when_there_may_be_more(tmp_path, monkeypatch):
    monkeypatch.setattr(_samples, "_COARSEST_TIME_S", 0)
    for rank, host in enumerate("ab"):
        with Script(tmp_path, 0, rank, **{"host.name": host}) as script:
            script.end(5)
    with Meter(tmp_path, "a") as meter:
        meter.rank(1, 0, rank_memory_used=1.0)
    os.utime(tmp_path / "samples" / "journal", (0, 0))
    ranks = Follower(str(tmp_path)).read().use.attempts[0].ranks
    samples, listed, list_streams = Samples(str(tmp_path)), [], _core.list_streams
    monkeypatch.setattr(_core, "list_streams", lambda path: listed.append(1) or list_streams(path))

    for _ in range(10):
        assert samples.during(ranks[0], T0, T0 + 5 * 10**9) == {"rank_memory_used": 1}
        assert not samples.during(ranks[1], T0, T0 + 5 * 10**9)
    assert len(listed) == 2
    with Meter(tmp_path, "b") as meter:
        meter.rank(1, 1, rank_memory_used=2.0)
    assert samples.during(ranks[1], T0, T0 + 5 * 10**9) == {"rank_memory_used": 2}
