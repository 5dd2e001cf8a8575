"""Memory stays flat in the trainer and in its flusher, however much is recorded."""

import json
import time

import psutil
import pytest

from stress.tally import Tally
from support.processes import helpers, start_script, wait_until

LONG = [pytest.mark.stress, pytest.mark.timeout(1800)]
STAGES = 10
MIB = 1 << 20
JOB = """
    import json, stepring, sys
    kind, count, journal_mb = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    with stepring.start(on_full="wait", max_journal_mb=journal_mb) as recorder:
        for stage, _ in enumerate(sys.stdin):
            if kind == "names":
                for number in range(stage * count, (stage + 1) * count):
                    recorder.emit(f"NAME_{number}")
            else:
                for _ in range(count // 4):
                    with recorder.span("BATCH"), recorder.span("FORWARD", loss=0.5):
                        pass
            assert recorder.flush()
            print(json.dumps(recorder.stats()), flush=True)
"""


def wait_until_loaded(helper, library):
    """The flusher loads its samplers and diagnosis in the background: on a busy machine, late."""

    def has_settled():
        before = helper.memory_info().rss
        time.sleep(1.5)
        loaded = any(library in each.path for each in helper.memory_maps())
        return loaded and helper.memory_info().rss == before

    wait_until(has_settled, timeout=60)


def soak(kind, total, under, *, journal_mb, env=None):
    """The last `stats()`, and the resident MiB of trainer and flusher after each stage."""
    trainer, flusher = [], []
    with start_script(JOB, kind, total // STAGES, journal_mb, env=env) as job:
        for _ in range(STAGES):
            print(file=job.stdin, flush=True)
            line = job.stdout.readline()
            assert line, job.stderr.read()
            (helper,) = helpers(under)
            if not flusher:
                wait_until(lambda: list(under.glob("**/samples/journal")))
                wait_until_loaded(helper, "numpy" if env else "stepring")
            trainer.append(psutil.Process(job.pid).memory_info().rss / MIB)
            flusher.append(helper.memory_info().rss / MIB)
    return json.loads(line), trainer, flusher


def growth(sizes):
    """Buffers come and go, and a leak raises the floor."""
    return min(sizes[-3:]) - max(sizes[:3])


@pytest.mark.parametrize("total", [4_000_000, pytest.param(100_000_000, marks=LONG)])
def test_memory_is_flat_over_many_events(total, tmp_path, record_property):
    stats, trainer, flusher = soak("spans", total, tmp_path, journal_mb=64)
    record_property("mib", (trainer, flusher))
    assert (stats["recorded"], stats["dropped"]) == (total + 1, 0)
    assert growth(trainer) < 1
    assert growth(flusher) < 1
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.seg")) <= 64 * MIB


@pytest.mark.parametrize("total", [300_000, pytest.param(10_000_000, marks=LONG)])
def test_memory_is_flat_over_many_distinct_names_that_are_exported(
    total, tmp_path, record_property
):
    with Tally() as collector:
        stats, trainer, flusher = soak(
            "names", total, tmp_path, journal_mb=2048, env=collector.environ
        )
    record_property("mib", (trainer, flusher))
    assert (stats["recorded"], stats["dropped"]) == (total + 1, 0)
    assert total - 4096 <= stats["excess_names"] < total
    assert collector.log_count == total + 2
    assert growth(trainer) < 1
    assert growth(flusher) < 6
