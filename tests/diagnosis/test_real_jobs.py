"""The ledger of real torchrun jobs, against what each job wrote in a log of its own."""

import itertools
import json
import statistics
from pathlib import Path

import pytest

import stepring
from support.forked_ranks import torchrun
from support.processes import run_command, write_script

JOB = """
    import json, os, signal, sys, time
    import stepring, torch, torch.distributed as dist

    how, stops = sys.argv[1], json.loads(sys.argv[2])
    rank = int(os.environ["RANK"])
    life = sum(os.path.exists(f"log-{n}-{rank}") for n in range(3))
    file = open(f"log-{life}-{rank}", "w", buffering=1)

    def log(what, step=None):
        print(json.dumps([what, step, time.time()]), file=file)

    called = time.time()
    with stepring.start(run="job") as recorder:
        log("start", time.time() - called)
        store = dist.FileStore(f"store-{life}", 2)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        recorder.step = int(open("saved").read()) if life else 0
        for step in range(recorder.step, 30):
            if how == "stop" and [step] == stops[life : life + 1]:
                log("end")
                sys.exit(143)
            with recorder.span("BATCH"):
                log("begin", step)
                time.sleep(0.02)
                if how == "kill" and rank == 1 and [step] == stops[life : life + 1]:
                    time.sleep(0.2)
                    log("death")
                    os.kill(os.getpid(), signal.SIGKILL)
                model(torch.ones(4)).backward()
                log("done", step)
            if step % 5 == 4:
                with recorder.checkpoint():
                    log("saving")
                    open(f"saved-{rank}", "w").write(str(step + 1))
                    os.replace(f"saved-{rank}", "saved")
                    time.sleep(0.05)
                    log("saved")
        dist.destroy_process_group()
        log("end")
"""


def read_log(life, rank):
    return [json.loads(line) for line in Path(f"log-{life}-{rank}").read_text().splitlines()]


def by_the_logs(lives):
    """The buckets and each life's lost steps, worked out from the logs alone."""
    time = dict.fromkeys(("startup", "restart", "downtime", "detection", "reprocessing"), 0.0)
    time |= {"checkpoint": 0.0, "warmup": 0.0, "productive": 0.0}
    highest, over_at, done_in, resumed = -1, None, [], []
    for life in range(lives):
        lead, other = read_log(life, 0), read_log(life, 1)
        first = min(lead[0][2], other[0][2])
        begun = {step: at for what, step, at in lead if what == "begin"}
        done = {step: at for what, step, at in lead if what == "done"}
        time["restart" if life else "startup"] += min(begun.values()) - first
        time["downtime"] += first - over_at if life else 0
        new_from = done[highest] if highest in done else min(begun.values())
        time["reprocessing"] += new_from - min(begun.values())

        saves = [(a[2], b[2]) for a, b in itertools.pairwise(lead) if b[0] == "saved"]
        saving = [(start, end) for start, end in saves if start >= new_from]
        time["checkpoint"] += sum(end - start for start, end in saving)
        between = sum(end - start for start, end in saving if end <= max(done.values()))
        lengths = [done[step] - begun[step] for step in done]
        warmup = 0 if highest in done else max(lengths[0] - statistics.median(lengths), 0)
        time["warmup"] += warmup
        time["productive"] += max(done.values()) - new_from - between - warmup

        over_at = max(lead[-1][2], other[-1][2])
        if other[-1][0] == "death":
            over_at = other[-1][2]
            time["detection"] += over_at - max(*done.values(), saves[-1][1])
        highest = max(highest, *done)
        done_in.append(done)
        resumed.append(min(begun))
    return time, [
        sum(s >= at for s in done) for done, at in zip(done_in, resumed[1:], strict=False)
    ]


def check(lives, record_property):
    report = stepring.open_run("stepring-runs/job").report()
    time, lost = by_the_logs(lives)
    measured = {bucket: report["time_s"][bucket] for bucket in time}
    record_property("worst_error_s", max(abs(measured[b] - time[b]) for b in time))
    assert (report["state"], report["attempts"], report["complete"]) == ("finished", lives, True)
    assert report["metrics"]["training_lost_step_count"] == sum(lost)
    # A life begins somewhere inside start(), which the logs cannot place.
    starting = sum(max(read_log(life, rank)[0][1] for rank in (0, 1)) for life in range(lives))
    for bucket, seconds in time.items():
        slack = starting * (bucket in ("startup", "restart", "downtime"))
        assert measured[bucket] == pytest.approx(seconds, rel=0.02, abs=0.05 + slack), bucket
    return report, lost


def test_a_job_that_is_killed_and_resumed_twice(record_property):
    run_command(torchrun(write_script(JOB), "kill", [13, 22], restarts=2))
    report, lost = check(3, record_property)
    assert [(f["kind"], f["rank"], f["step"], f["lost_steps"]) for f in report["faults"]] == [
        ("killed", 1, 13, 3),
        ("killed", 1, 22, 2),
    ]
    assert (lost, report["checkpoint_advice"]["enough_evidence"]) == ([3, 2], True)


def test_a_job_that_is_stopped_cleanly_and_resumed(record_property):
    command = torchrun(write_script(JOB), "stop", [12])
    run_command(command, code=None)
    assert stepring.open_run("stepring-runs/job").report()["state"] == "stopped"
    run_command(command)
    report, lost = check(2, record_property)
    assert (report["faults"], lost) == ([], [2])
    downtime_ms = report["time_s"]["downtime"] * 1000
    assert report["metrics"]["training_manual_downtime_ms"] == pytest.approx(downtime_ms)
