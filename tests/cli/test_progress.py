import json
import os
import select
import signal
import subprocess
import sys

import pytest

from support.jobs import Script

# The real commands, with a bar that does not wait for them to be slow.
_EAGER = "from stepring.cli import _main, _progress; _progress._DELAY_S = {}; _main.main()"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    path = tmp_path_factory.mktemp("progress") / "run"
    with Script(path, 0) as script:
        script.batches(0, *range(1, 20_000))
        script.end(20_000)
    return str(path)


def in_terminal(tmp_path, *arguments, delay_s=0, interrupt_at=None):
    """The exit status, standard output, and what standard error's terminal was sent."""
    master, slave = os.openpty()
    with open(tmp_path / "out", "wb") as out:
        process = subprocess.Popen(
            [sys.executable, "-c", _EAGER.format(delay_s), *arguments],
            env=os.environ | {"TERM": "xterm"},
            stdout=out,
            stderr=slave,
            cwd=tmp_path,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
    shown = b""
    try:
        while process.poll() is None or select.select([master], [], [], 0)[0]:
            if select.select([master], [], [], 0.05)[0]:
                shown += os.read(master, 1 << 16)
            if interrupt_at and interrupt_at in shown:
                process.send_signal(signal.SIGINT)
                interrupt_at = None
    finally:
        process.kill()
        process.wait()
        os.close(master)
        os.close(slave)
    return process.returncode, (tmp_path / "out").read_text(), shown


@pytest.mark.parametrize("command", ["report", "page", "compare", "top"])
def test_a_slow_command_shows_a_bar_on_standard_error_alone(run, tmp_path, command):
    arguments = {
        "report": ["report", run, "--json"],
        "page": ["report", run, "--json", "--html", "page.html"],
        "compare": ["compare", run, run, "--json"],
        "top": ["top", run, "--once"],
    }[command]
    status, out, shown = in_terminal(tmp_path, *arguments)
    assert status == 0
    assert b"Reading" in shown
    assert b"Diagnosing" in shown
    assert "Reading" not in out
    assert command == "top" or json.loads(out)["schema"]


def test_a_quick_command_shows_no_bar(run, tmp_path):
    status, _, shown = in_terminal(tmp_path, "report", run, delay_s=3600)
    assert (status, shown) == (0, b"")


def test_a_pipe_gets_no_bar_even_with_colour_forced(run):
    done = subprocess.run(
        [sys.executable, "-c", _EAGER.format(0), "report", run, "--json"],
        env=os.environ | {"FORCE_COLOR": "1"},
        capture_output=True,
        check=True,
    )
    assert done.stderr == b""


def test_ctrl_c_stops_a_report_and_gives_the_cursor_back(run, tmp_path):
    arguments = "report", run, "--window=1", "--html", "page.html"
    status, out, shown = in_terminal(tmp_path, *arguments, interrupt_at=b"Diagnosing")
    assert (status, out) == (130, "")
    assert b"Traceback" not in shown
    assert shown.rindex(b"\x1b[?25h") > shown.rindex(b"\x1b[?25l")
    assert os.listdir(tmp_path) == ["out"]
