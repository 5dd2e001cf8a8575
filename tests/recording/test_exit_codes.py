"""How a recorder that nobody closes learns the exit code, and leaves it as it is."""

import subprocess
import sys
from pathlib import Path

import pytest

import stepring
from support.processes import run_script

JOB = """
    import contextlib, multiprocessing, sys, threading
    from sys import exit as leave
    import stepring

    def main():
        stepring.start(run="job", dir=".").emit("BEGUN")
        {ending}

    def survive():
        try:
            sys.exit(5)
        except SystemExit as error:
            error.code += 1
            assert (error.code, error.args) == (6, (5,))
        (thread := threading.Thread(target=sys.exit, args=(7,))).start()
        thread.join()

    if __name__ == "__main__" and sys.argv[1:]:
        (worker := multiprocessing.get_context(sys.argv[1]).Process(target=main)).start()
        worker.join()
        sys.exit(worker.exitcode)
    elif __name__ == "__main__":
        main()
"""


@pytest.mark.parametrize(
    ("ending", "child", "code", "state"),
    [
        ("raise SystemExit(2)", (), 2, "failed"),
        ("leave(1)", (), 1, "failed"),
        ("sys.exit('no data')", (), 1, "failed"),
        ("sys.exit(143)", (), 143, "stopped"),
        ("survive(); sys.exit()", (), 0, "finished"),
        ("sys.exit(3)", ("fork",), 3, "failed"),
        ("sys.exit(3)", ("forkserver",), 3, "failed"),
        ("raise SystemExit(3)", ("spawn",), 3, "failed"),
        ("survive()", ("fork",), 0, "finished"),
    ],
)
def test_the_exit_code_decides_how_the_run_ended(ending, child, code, state):
    result = run_script(JOB.format(ending=ending), *child, code=code)
    assert result.stderr == ("no data\n" if "no data" in ending else "")
    assert stepring.open_run("job").report()["state"] == state


def test_exiting_with_an_exception_does_not_keep_its_frames_files_open():
    script = """
        import sys, stepring

        def train():
            log = open("log", "w")
            log.write("kept")
            raise ValueError("no data")

        stepring.start(run="job", dir=".")
        try:
            train()
        except ValueError as error:
            sys.exit(error)
    """
    run_script(script, code=1)
    assert Path("log").read_text() == "kept"
    assert stepring.open_run("job").report()["state"] == "failed"


@pytest.mark.parametrize("code", ["(0,)", "type('Refused', (OSError,), {'code': 7})()"])
def test_an_odd_code_gives_the_same_status_as_without_a_recorder(code):
    plain = subprocess.run([sys.executable, "-c", f"import sys; sys.exit({code})"], check=False)
    script = f"import sys, stepring; stepring.start(run='job', dir='.'); sys.exit({code})"
    run_script(script, code=plain.returncode)


def test_sys_exit_keeps_its_hash_and_is_seen_from_code_that_has_run_often():
    script = """
        import sys, stepring

        def main():
            for step in range(1000):
                if step == 999:
                    sys.exit(codes[sys.exit])

        codes = {sys.exit: 4}
        stepring.start(run="job", dir=".")
        main()
    """
    run_script(script, code=4)
    assert stepring.open_run("job").report()["state"] == "failed"
