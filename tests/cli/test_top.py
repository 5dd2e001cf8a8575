import contextlib
import os
import re
import select
import signal
import subprocess
import sys
import termios

import pytest
from rich.cells import cell_len
from rich.console import Console

import stepring
from stepring.live._follower import follow
from stepring.views._top import Selection, parse_ranks, top_frame
from support.jobs import Script
from support.processes import run_stepring, wait_until

ENTER, LEAVE = "\x1b[?1049h", "\x1b[?1049l"


@pytest.fixture(scope="module")
def crowd(tmp_path_factory):
    """100 ranks. 77 is slow to load, and 90 fails at the end."""
    path = tmp_path_factory.mktemp("top") / "crowd"
    for rank in range(100):
        with Script(path, 0, rank, **{"host.name": f"{'訓練-' * 30}{rank // 8}"}) as script:
            for step in range(30):
                loaded = step + (0.5 if rank == 77 else 0.01)
                script.span("DATA", step, loaded, step)
                script.span("BATCH", loaded, step + 1, step)
            script.end(30, "failed" if rank == 90 else "finished")
    return path


def frame(report, selection=None, *, live=True, size=(80, 24)):
    console = Console(width=size[0], height=size[1])
    return [
        line.plain for line in top_frame(console, report, selection or Selection(), live=live).lines
    ]


def ranks_in(lines):
    return [int(found[1]) for line in lines if (found := re.match(r" *(\d+)  ", line))]


class Terminal:
    def __init__(self, *arguments):
        self.master, self.slave = os.openpty()
        termios.tcsetwinsize(self.slave, (24, 80))
        self.mode = termios.tcgetattr(self.slave)
        self.output = b""
        self.process = subprocess.Popen(
            [sys.executable, "-m", "stepring", "top", "--interval=0.1", *arguments],
            env={k: v for k, v in os.environ.items() if k not in ("COLUMNS", "LINES")}
            | {"TERM": "xterm"},
            **dict.fromkeys(("stdin", "stdout", "stderr"), self.slave),
        )

    def expect(self, pattern):
        """Waits for it in what has come since the last match."""

        def match():
            exited = self.process.poll() is not None
            while select.select([self.master], [], [], 0)[0]:
                self.output += os.read(self.master, 1 << 16)
            found = re.search(pattern.encode(), self.output, re.DOTALL)
            assert found or not exited, self.output[-2000:].decode(errors="replace")
            return found

        end = wait_until(match, what=pattern).end()
        self.output = self.output[end:]

    def expect_as_it_was(self):
        self.expect(re.escape(LEAVE))
        wait_until(lambda: termios.tcgetattr(self.slave) == self.mode, what="the old mode")

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self.master)
        os.close(self.slave)


def test_the_telling_ranks_come_first_and_a_line_sums_up_the_rest(crowd):
    lines = frame(follow(crowd).report())
    shown = ranks_in(lines)
    assert shown[:3] == [90, 77, 0]
    assert lines[-2] == f"{100 - len(shown)} more: finished, step 29"
    row = next(line for line in lines if line.startswith("  77"))
    assert re.fullmatch(r"  77  訓練.*….*-9 +29 .* finished .* straggler", row)


@pytest.mark.parametrize("size", [(80, 24), (60, 12), (200, 50)])
def test_a_frame_fits_the_terminal_and_paging_reaches_every_rank(crowd, size):
    report, seen = follow(crowd).report(), []
    while len(seen) < 100:
        lines = frame(report, Selection(first=len(seen)), size=size)
        assert len(lines) == size[1]
        assert max(map(cell_len, lines)) <= size[0]
        seen += ranks_in(lines)
    assert set(seen) == set(range(100))


def test_a_failed_run_shows_its_error(tmp_path):
    error = {"exception.type": "ValueError", "exception.message": "bad\x1b[2J shard"}
    with Script(tmp_path, 0) as script:
        script.batches(0, 1, 2, 3)
        script.emit(3, "PROCESS_END", **error, **{"stepring.outcome": "failed"})
    shown = "\n".join(frame(follow(tmp_path).report()))
    assert "ValueError: bad" in shown
    assert "\x1b" not in shown


def test_a_pipe_gets_one_frame_with_every_rank_asked_for(crowd):
    output = run_stepring("top", crowd, "--ranks", "0-39, 77,500-999999999").stdout
    assert ranks_in(output.splitlines()) == [*range(40), 77]
    assert "goodput" in output
    assert "\x1b" not in output


@pytest.mark.parametrize("text", ["", "a", "3-1", "1-2-3", "-1", "1,,2"])
def test_bad_ranks_are_refused(text):
    with pytest.raises(ValueError, match="such as 0-7,12"):
        parse_ranks(text)


def test_it_waits_for_a_run_follows_it_and_leaves_its_last_frame():
    with contextlib.closing(Terminal()) as terminal:
        terminal.expect(re.escape(ENTER) + ".*Waiting for the run")
        with stepring.start(run="[red]job") as recorder:
            with recorder.span("BATCH", step=41):
                pass
            with recorder.span("[b]\x1b[2J"):
                terminal.expect(r"\[red\]job.*running.* 41 .*\[b\]\\x1b\[2J")
        terminal.expect_as_it_was()
        terminal.expect("finished.*goodput")
        assert terminal.process.wait(20) == 0


def test_keys_page_through_the_ranks_and_q_gives_the_terminal_back(crowd):
    with contextlib.closing(Terminal(crowd)) as terminal:
        terminal.expect(r" 1-\d+ of 100")
        for keys, place in (("j\x1b[B", r" 3-\d+ of"), ("G", "-100 of"), ("s", "order by need")):
            os.write(terminal.master, keys.encode())
            terminal.expect(place)
        terminal.process.send_signal(signal.SIGTSTP)
        terminal.expect_as_it_was()
        os.waitpid(terminal.process.pid, os.WUNTRACED)
        terminal.process.send_signal(signal.SIGCONT)
        terminal.expect("order by need")
        os.write(terminal.master, b"q")
        terminal.expect_as_it_was()
        assert terminal.process.wait(20) == 0


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 0), (signal.SIGTERM, 143)])
def test_a_signal_gives_the_terminal_back(number, code):
    with contextlib.closing(Terminal()) as terminal:
        terminal.expect("Waiting")
        terminal.process.send_signal(number)
        terminal.expect_as_it_was()
        assert terminal.process.wait(20) == code
