"""The examples run, and record what they say. Keras's is run beside its adapter's tests."""

import runpy
import sys
from pathlib import Path

import pytest

import stepring
from support.forked_ranks import torchrun
from support.processes import run_command

EXAMPLES = Path(__file__).parents[1] / "examples"


def counts(report):
    return {row["name"]: row["count"] for row in report["spans"] if row["rank"] == 0}


def test_the_ddp_loop_is_killed_and_resumes():
    run_command(torchrun(EXAMPLES / "pytorch_ddp.py", "--crash-at", 25, restarts=1))
    report = stepring.open_run().report()
    assert (report["state"], report["ranks"], report["attempts"]) == ("finished", [0, 1], 2)
    assert [(f["kind"], f["rank"], f["step"]) for f in report["faults"]] == [("killed", 1, 25)]
    assert counts(report).items() >= {"BATCH": 45, "CHECKPOINT": 4}.items()


def test_lightning():
    runpy.run_path(str(EXAMPLES / "lightning_fit.py"))
    expected = {"BATCH": 30, "BACKWARD": 30, "VALIDATION": 3, "CHECKPOINT": 3}
    assert counts(stepring.open_run().report()).items() >= expected.items()


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        ("jax_loop.py", {"BATCH": 100, "DATA": 100}),
        ("xgboost_train.py", {"TRAINING": 1, "BATCH": 30, "CHECKPOINT": 1}),
    ],
)
def test_a_hand_written_loop(script, expected):
    assert "stepring:" not in run_command([sys.executable, EXAMPLES / script]).stderr
    report = stepring.open_run().report()
    assert (report["state"], counts(report)) == ("finished", expected)
