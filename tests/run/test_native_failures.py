"""The native readers and writers fail cleanly: on a full disk, and when Python exits under them."""

import pytest

from support.processes import run_script

FULL_DISK = """
import resource, signal
from stepring import _core

signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
appender = _core.Appender("run", "0a", {}, 1 << 30)
appender.add(1, "PROCESS_START", None, {})
appender.commit()
appender.add(2, "X", None, {})
usual = resource.getrlimit(resource.RLIMIT_FSIZE)
for call, limit in [
    (lambda: appender.commit(alive_ns=3), (1, usual[1])),
    (lambda: appender.add(4, "Y", None, {}), usual),
    (appender.commit, usual),
]:
    resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    try:
        call()
    except OSError:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
        print("refused")
print(_core.Appender("run", "0a", {}, 1 << 30).cursor)
"""

# It lingers as the interpreter shuts down, so that the thread asks for the GIL meanwhile.
EXIT_DURING = """
import sys, threading, time
from stepring import _core

class Slow:
    def __del__(self, sleep=time.sleep):
        sleep(0.1)

class Garbage:
    def __del__(self):
        begun.set()
        time.sleep(0.001)

def callback():
    def write(_):
        begun.set()
        while True:
            pass

    trace = _core.PerfettoTrace(write)
    trace.track("a", 0, 0, None)
    trace.flush()

def snapshot():
    summary, kept = _core.Summary("run", "0a"), []
    while True:
        garbage = Garbage()
        garbage.cycle = garbage
        kept.append(summary.snapshot())

sys.modules["slow"], begun = Slow(), threading.Event()
threading.Thread(target=CALL, daemon=True).start()
begun.wait()
print("begun")
"""


def test_an_appender_that_has_failed_takes_no_more_events():
    assert run_script(FULL_DISK).stdout.split() == ["refused"] * 3 + ["1"]


@pytest.mark.parametrize("call", ["callback", "snapshot"])
def test_python_can_exit_while_a_daemon_thread_is_in_the_core(call):
    result = run_script(EXIT_DURING.replace("CALL", call))
    assert (result.returncode, result.stdout, result.stderr) == (0, "begun\n", "")
