"""Writers and flushers are killed at random moments."""

import json
import os
import re
import sys
from pathlib import Path

import pytest

import stepring
from stepring import _core
from stress.killer import MOST_EVENTS, WRITERS
from support.processes import helpers, run_command, wait_until

RUN = "stepring-runs/job"
HERE = Path(__file__).parent
LONG = [pytest.mark.stress, pytest.mark.timeout(1800)]


def streams():
    for stream in _core.list_streams(RUN):
        if text := b"".join(iter(_core.LineFeed(RUN, stream).next, None)):
            yield json.loads(text[: text.index(b"\n")])["rank"], text


@pytest.mark.parametrize("kills", [30, pytest.param(10_000, marks=LONG)])
def test_no_returned_event_is_lost_torn_or_doubled(kills, tmp_path, record_property):
    command = [sys.executable, HERE / "killer.py", 7, kills // (WRITERS + 1)]
    result = run_command(command, env={"PYTHONPATH": str(HERE.parent)}, timeout=1500)
    returned = json.loads(result.stdout)
    wait_until(lambda: not helpers(tmp_path))
    report = stepring.open_run(RUN).report()

    expected = [(b"%d" % step, b"x" * (step % 50)) for step in range(MOST_EVENTS)]
    kept = {}
    for rank, text in streams():
        found = re.findall(rb'"E", "step": (\d+), [^{]*{"text": "(x*)"}', text)
        intact = found == expected[: len(found)]
        assert intact, f"rank {rank}"
        assert text.count(b"\n") == len(found) + 2
        assert b"PROCESS_LOST" in text.rsplit(b"\n", 2)[1]
        assert rank not in kept
        kept[rank] = len(found)
    # One more is a call that had published its event and was about to return.
    assert {kept.get(rank, 0) - count for rank, count in enumerate(returned)} <= {0, 1}
    assert sum(returned) > 0
    assert report["complete"]
    assert not os.listdir(os.environ["STEPRING_SHM_DIR"])
    record_property("events", sum(kept.values()))
    record_property("writers_that_recorded", len(kept))
