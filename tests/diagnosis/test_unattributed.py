"""Time that is in no span: when it is a finding, and the function that real samples name."""

import os
from collections import Counter

import pytest

import stepring
from stepring.live import follow
from stepring.model.report import commonest_place
from stepring.views._verdict import judge
from support.jobs import Script
from support.journal import events
from support.processes import run_script

JOB = """\
import queue, sys, threading, time
import stepring

ready = queue.Queue(1)

def fill():
    while True:
        time.sleep(0.05)
        ready.put(0)

def starve():
    ready.get()  # starves

def get_batch():
    until = time.monotonic() + 0.035
    while time.monotonic() < until: pass  # spins

def log():
    time.sleep(0.005)

def nothing():
    pass

threading.Thread(target=fill, daemon=True).start()
for run, between, inside in [
    ("starved", starve, nothing), ("busy", log, get_batch), ("timed", nothing, nothing)
]:
    with stepring.start(run=run, dir=".") as recorder:
        for step in range(20 if run == "timed" else 50):
            between()
            if run == "timed":
                with recorder.span("ROLLOUT"):
                    starve()
            with recorder.span("BATCH", note="has attributes"):
                inside()
                for name in ("FORWARD", "BACKWARD", "OPTIMIZER"):
                    with recorder.span(name):
                        time.sleep(0.003)
"""


def line(comment):
    return next(n for n, text in enumerate(JOB.splitlines(), 1) if text.endswith(f"# {comment}"))


def found(path):
    findings = stepring.open_run(path).report()["findings"]
    return [each for each in findings if each["type"] == "unattributed"]


@pytest.mark.usefixtures("stacks")
def test_samples_name_the_function_and_a_job_with_no_gaps_gets_none():
    run_script(JOB, env={"CUDA_VISIBLE_DEVICES": ""})
    (starved,), (busy,) = found("starved"), found("busy")
    assert "were in starve, most often at script_" in starved["summary"]
    assert f".py:{line('starves')}, waiting on a queue." in starved["summary"]
    assert "recorder.iterate()" in starved["advice"]
    assert busy["stack"][-1].endswith(f":{line('spins')} get_batch")
    assert (starved["phase"], busy["phase"]) == ("BETWEEN", "BATCH")
    assert "waiting" not in busy["summary"]

    report = follow("starved").report()
    assert any(f":{line('starves')} starve" in note for note in report.diagnosis.notes)
    assert judge(report).headline.endswith("more could not be attributed.")
    assert any("were in starve" in why for why in judge(report).why)

    assert not found("timed")
    taken = [each["attributes"] for each in events("timed") if each["event"] == "PYTHON_STACK"]
    assert all("stepring.still_ns" in each for each in taken)


def write(stack=None, *, rank=0, gap=0.03, cover=None, late=False, **about):
    """60 steps of 40 ms, with a sample in each gap or, if `late`, in each batch."""
    with Script("run", 0, rank, **about) as process:
        for step in range(60):
            at = 1 + step * 0.04
            sample = {"stepring.stack": stack}
            if cover:
                process.emit(at, f"{cover[0]}_START", **cover[1])
            if stack:  # the batch is recorded in hindsight, after the sample
                process.emit(at + (0.035 if late else 0.02), "PYTHON_STACK", **sample)
            if cover:
                process.emit(at + gap, f"{cover[0]}_END")
            process.span("BATCH", at + gap, at + 0.04, step)
        process.end(4)


OWN = "/work/train.py:9 <module>\n/work/train.py:4 get_batch"
QUEUE = f"{OWN}\npython3.11/queue.py:171 get\npython3.11/threading.py:327 wait"
BARRIER = f"{OWN}\nsite-packages/torch/distributed/distributed_c10d.py:4000 barrier"
GPU = {"stepring.accelerator": "nvidia"}


def test_the_cost_is_the_gaps_and_needs_no_samples():
    write()
    (finding,) = found("run")
    assert finding["cost_s"] == pytest.approx(57 * 0.03, rel=1e-3)
    assert finding["stack"] is None


def test_a_smaller_share_is_a_finding_only_where_samples_name_a_function():
    for run, sample in (("bare", None), ("named", OWN)):
        with Script(run, 0) as process:
            for step in range(60):
                if sample:
                    process.emit(step + 0.05, "PYTHON_STACK", **{"stepring.stack": sample})
                process.span("BATCH", step + 0.08, step + 1, step)
            process.end(61)
    assert (len(found("bare")), len(found("named"))) == (0, 1)


def test_stalls_in_a_gap_stay_stalls_and_their_samples_name_the_function():
    with Script("run", 0) as process:
        at = 1
        for step in range(60):
            if step % 5 == 4:
                process.emit(at + 0.1, "PYTHON_STACK", **{"stepring.stack": QUEUE})
                at += 0.12
            process.span("BATCH", at, at := at + 0.03, step)
        process.end(at)
    report = follow("run").report()
    assert {each.type for each in report.findings} == {"stall"}
    assert "get_batch, most often at train.py:4, waiting on a queue" in report.findings[0].summary
    assert judge(report).headline.endswith("more could not be attributed.")


def test_a_sample_that_turns_out_to_be_in_a_span_names_nothing():
    write(OWN, late=True)
    assert found("run")[0]["stack"] is None


@pytest.mark.parametrize(
    "how",
    [
        {"gap": 0.004},
        {"stack": BARRIER},
        {"cover": ("GC", {"generation": 2})},
        {"cover": ("COMM", {"op": "barrier", "group": "world"})},
        {"cover": ("DATA", {})},
    ],
)
def test_short_or_explained_gaps_are_no_finding(how):
    write(**how)
    report = stepring.open_run("run").report()
    assert not found("run")
    assert not any("no span" in note for note in report["diagnosis"]["notes"])


def test_a_gap_that_one_rank_lacks_may_be_a_wait_for_that_rank():
    for rank, gap in enumerate((0.001, 0.03, 0.03)):
        write(rank=rank, gap=gap)
    assert not found("run")


def test_on_a_gpu_only_a_wait_on_the_host_is_a_finding():
    write(OWN, **GPU)
    (note,) = stepring.open_run("run").report()["diagnosis"]["notes"]
    assert "75% of each step is in no span, most often at train.py:4 get_batch" in note
    assert not found("run")
    os.rename("run", "earlier")
    write(QUEUE, **GPU)
    assert found("run")[0]["upper_bound"]


LOOP = ("t.py:30 <module>", "t.py:20 main")
FIT = ("t.py:30 <module>", "site-packages/lightning/pytorch/trainer/trainer.py:9 fit")


@pytest.mark.parametrize(
    ("samples", "frame", "share"),
    [
        (
            {
                (*LOOP, "t.py:5 get_batch", "t.py:5 <listcomp>", "t.py:1 read"): 4,
                (*LOOP, "t.py:6 get_batch", "t.py:2 crop", "site-packages/numpy/a.py:1 pad"): 3,
                ("t.py:30 <module>", "t.py:25 main", "t.py:9 log"): 3,
            },
            "t.py:5 get_batch",
            0.7,
        ),
        ({(*LOOP, "t.py:5 get_batch", "t.py:5 <genexpr>"): 2}, "t.py:5 get_batch", 1),
        ({("t.py:7 <module>",): 3, ("t.py:8 <module>",): 1}, "t.py:7 <module>", 0.75),
        ({(*FIT, "t.py:3 on_batch_end"): 3, FIT: 2}, "t.py:3 on_batch_end", 0.6),
        ({(*FIT, "site-packages/tqdm/std.py:4 update"): 1, FIT: 3}, FIT[1], 0.75),
    ],
)
def test_the_place_is_the_innermost_function_with_most_samples(samples, frame, share):
    assert commonest_place(Counter(samples))[1:] == (frame, share)
