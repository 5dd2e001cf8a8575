"""`stepring run` as a wrapper of any command: signals, exit codes and the environment."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import stepring
from support.journal import events
from support.processes import run_command, run_script, start_script, warnings_in, write_script

RUN = (sys.executable, "-m", "stepring", "run", "--")


@pytest.mark.parametrize(
    ("line", "code"), [("exit 7", 7), ("kill -TERM $$", -15), ("kill -KILL $$", -9)]
)
def test_it_ends_as_the_command_did(line, code):
    run_command([*RUN, "sh", "-c", line], code=code)


def test_a_missing_command_is_named():
    result = run_command([*RUN, "no-such-program"], code=127)
    assert "cannot run no-such-program" in result.stderr


def test_signals_reach_the_command():
    script = """
        import signal, sys
        wanted = {signal.SIGUSR1, signal.SIGINT, signal.SIGTERM}
        assert not signal.pthread_sigmask(signal.SIG_BLOCK, wanted)
        print("ready", flush=True)
        for _ in wanted:
            print(signal.sigtimedwait(wanted, 60).si_signo, flush=True)
        sys.exit(5)
    """
    with start_script(script, prefix=RUN) as process:
        assert process.stdout.readline() == "ready\n"
        for number in (signal.SIGUSR1, signal.SIGINT, signal.SIGTERM):
            process.send_signal(number)
            assert int(process.stdout.readline()) == number
        assert process.wait() == 5


def test_a_script_that_never_trains_keeps_its_sitecustomize_and_loads_nothing():
    Path("own").mkdir()
    Path("own/sitecustomize.py").write_text("MARK = 'own'")
    script = "import sys, sitecustomize; print(sitecustomize.MARK, 'stepring' in sys.modules)"
    result = run_script(script, prefix=RUN, env={"PYTHONPATH": os.path.abspath("own")})
    assert result.stdout == "own False\n"
    assert not Path("stepring-runs").exists()


def test_an_interpreter_without_stepring_is_unharmed():
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "bare"], check=True)
    Path("torch.py").write_text("print('imported')")
    result = run_command([*RUN, "bare/bin/python", "-c", "import torch"])
    assert result.stdout == "imported\n"
    assert "cannot load stepring" in warnings_in(result.stderr)[0]


@pytest.mark.parametrize(
    ("arguments", "environ", "name"),
    [
        (["--nnodes=2"], {"PET_MASTER_ADDR": "bert-node-0-0.bert"}, "bert"),
        (["--nnodes=2", "--rdzv-id", "7"], {}, "7"),
        (["--nnodes", "1:4"], {}, None),
        ([], {"PET_NNODES": "2"}, None),
        ([], {"PMI_SIZE": "2"}, None),
        (["--nnodes=1"], {}, "run-"),
    ],
)
def test_each_nodes_launch_finds_the_jobs_name_or_warns(arguments, environ, name):
    result = run_command([*RUN, "sh", "-c", "echo $STEPRING_RUN", "sh", *arguments], env=environ)
    assert result.stdout.startswith(name or "run-")
    assert result.stderr.count("Set STEPRING_RUN") == (name is None)


def test_a_bad_setting_is_one_warning_and_the_command_runs():
    Path("config.json").write_text('{"ring_md": 8}')
    result = run_script("print('ran')", prefix=RUN, env={"STEPRING_CONFIG": "config.json"})
    (warning,) = warnings_in(result.stderr)
    assert "Did you mean 'ring_mb'" in warning
    assert result.stdout == "ran\n"


@pytest.mark.parametrize(
    ("ending", "code", "state"),
    [
        ("sys.exit(3)", 3, "failed"),
        ("raise SystemExit(1)", 1, "failed"),
        ("os._exit(3)", 3, "failed"),
        ("stepring.start().close(); leave_late(4)", 4, "failed"),
        ("with contextlib.suppress(SystemExit): sys.exit(3)", 0, "finished"),
        ("os.kill(os.getpid(), 9)", -9, "failed"),
    ],
)
def test_the_report_says_how_the_script_ended(ending, code, state):
    script = f"""
        import atexit, contextlib, os, sys
        late = []
        leave_late = late.append
        atexit.register(lambda: late and os._exit(*late))  # after the recorder has closed
        import stepring
        with stepring.start().span("BATCH"):
            pass
        {ending}
    """
    result = run_script(script, prefix=RUN, code=code)
    assert stepring.open_run().report()["state"] == state
    assert (result.stdout, state in result.stderr.lower()) == ("", True)


SLOW_TO_START = """
    import sys, time
    print(time.time_ns())
    time.sleep(0.3)
    if sys.argv[1:] == ["notebook"]:
        sys.modules["ipykernel"] = sys
    import stepring
    with stepring.start().span("BATCH"):
        pass
    sys.exit(sys.argv[1:] == ["fails"])
"""


def starts():
    found = events(stepring.open_run().path)
    return sorted(each["time_ns"] for each in found if each["event"] == "PROCESS_START")


def test_start_up_counts_from_the_launch_and_a_restart_from_its_own_process():
    line = 'date +%s%N; sleep 0.2; export RANK=0; "$0" "$1" fails; date +%s%N; "$0" "$1"'
    result = run_command([*RUN, "sh", "-c", line, sys.executable, write_script(SLOW_TO_START)])
    launched, _, failed, restarted = map(int, result.stdout.split())
    first, second = starts()
    assert first < launched < failed < second < restarted
    report = stepring.open_run().report()
    assert (report["attempts"], report["state"]) == (2, "finished")
    assert report["time_s"]["startup"] > 0.5
    assert report["time_s"]["restart"] > 0.3


def test_the_life_of_a_parent_that_is_no_launcher_is_not_start_up():
    line = 'date +%s%N; "$0" "$1"; true'
    result = run_command([*RUN, "sh", "-c", line, sys.executable, write_script(SLOW_TO_START)])
    spawned, began = map(int, result.stdout.split())
    assert spawned < starts()[0] < began


def test_nor_is_the_life_of_a_notebook():
    began = int(run_script(SLOW_TO_START, "notebook", prefix=RUN).stdout)
    assert starts()[0] > began + 0.29e9
