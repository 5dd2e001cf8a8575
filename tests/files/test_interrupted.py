"""A command that is told to end leaves nothing half written."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.jobs import Script
from support.processes import run_script, wait_until

LINE = b'{"time_ns": 1700000000000000000, "event": "E"}\n'

# It is signalled when the output is half written, which no other process could time.
SIGNALLED_WHILE_WRITING = """
    import os, signal, sys
    from stepring.cli._main import main

    def audit(event, arguments):
        if event == "os.rename" and "partial" in str(arguments[0]):
            signal.raise_signal(signal.SIGTERM)
        if event in ("os.remove", "shutil.rmtree") and "partial" in str(arguments[0]):
            signal.raise_signal(signal.SIGHUP)

    sys.addaudithook(audit)
    main()
"""


def start_import(*prefix):
    command = [*prefix, sys.executable, "-m", "stepring", "import", "/dev/stdin", "-o", "run"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = subprocess.Popen(command, **pipes)
    wait_until(os.listdir, what="the partial folder")
    return process


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_an_import_that_is_signalled_dies_of_it_and_leaves_nothing(number):
    with start_import() as process:
        process.send_signal(number)
        assert (process.wait(), process.stderr.read()) == (-number, b"")
    assert os.listdir() == []


def test_under_nohup_an_import_outlives_a_hangup():
    with start_import("nohup") as process:
        process.send_signal(signal.SIGHUP)
        process.communicate(LINE)
    assert (process.returncode, os.listdir()) == (0, ["run"])


@pytest.mark.parametrize(
    "command", ["export -o out/a.jsonl", "export -o out/traces/", "report --html out/a.html"]
)
def test_a_second_signal_does_not_stop_the_clearing_up(command):
    with Script("run", 0) as process:
        process.batches(0, 1, 2)
    Path("out").mkdir()
    run_script(SIGNALLED_WHILE_WRITING, *command.split(), "run", code=-signal.SIGTERM)
    assert os.listdir("out") == []
