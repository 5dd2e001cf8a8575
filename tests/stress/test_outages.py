"""The collector comes and goes all through a run."""

import contextlib
import random
import subprocess
import time

import numpy as np
import pytest

from stress.tally import Tally
from support.processes import helpers, start_script, wait_until

LONG = [pytest.mark.stress, pytest.mark.timeout(1800)]
JOB = """
    import stepring, sys
    with stepring.start(on_full="wait", shutdown_timeout=60) as recorder:
        batch = recorder.span("BATCH")
        print(flush=True)
        for line in sys.stdin:
            for _ in range(int(line)):
                with batch:
                    pass
        while not recorder.flush(1):
            pass
"""


@pytest.mark.parametrize(
    ("events", "slices"), [(100_000, 4), pytest.param(10_000_000, 40, marks=LONG)]
)
def test_every_span_arrives_in_the_end(events, slices, tmp_path, record_property):
    chance = random.Random(7)
    outages = 0
    with Tally() as collector, start_script(JOB, env=collector.environ) as job:
        try:
            job.stdout.readline()
            while job.poll() is None:
                if outages < slices:
                    print(events // 2 // slices, file=job.stdin, flush=True)
                else:
                    job.stdin.close()
                with contextlib.suppress(subprocess.TimeoutExpired):
                    job.wait(chance.uniform(0.1, 0.8))
                collector.stop()
                time.sleep(chance.uniform(0, 0.3))
                collector.start()
                outages += 1
        finally:
            job.kill()
        assert (job.returncode, job.stderr.read()) == (0, "")
        wait_until(lambda: not helpers(tmp_path))

    ids = np.sort(collector.span_ids())
    distinct = 1 + np.count_nonzero(np.diff(ids))
    assert distinct == events // 2
    assert collector.log_count >= events + 2
    record_property("outages", outages)
    record_property("spans_sent_again", int(len(ids) - distinct))
