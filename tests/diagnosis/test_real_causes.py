"""The causes of real jobs' findings. benchmarks/scorecard has many more."""

import stepring
from support.processes import run_script, wait_until

PAUSES = """
    import gc, time
    import stepring, torch

    @torch.compile(backend="eager", dynamic=False)
    def layers(x):
        for _ in range(40):
            x = x.sin() + 1
        return x

    layers(torch.ones(8))
    gc.disable()
    with stepring.start(run="job") as recorder:
        for step in range(60):
            with recorder.span("DATA"):
                time.sleep(1.5 if step == 20 else 0.005)
            with recorder.span("BATCH"):
                with recorder.span("FORWARD"):
                    layers(torch.ones(9 if step == 30 else 8))
                with recorder.span("OPTIMIZER"):
                    end = time.monotonic() + 1
                    while step == 40 and time.monotonic() < end:
                        gc.collect()
"""
RIVALS = """
    import os, subprocess, time
    import stepring

    rivals = []
    with stepring.start(run="job") as recorder:
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        for step in range(160):
            if step == 120:
                loop = f"while kill -0 {os.getpid()}; do :; done"
                rivals = [subprocess.Popen(["sh", "-c", loop]) for _ in range(12)]
            with recorder.span("BATCH"):
                # The slack hides the machine's other load, but not the rivals.
                end, due = time.thread_time() + 0.01, time.monotonic() + 0.05
                while time.thread_time() < end:
                    pass
                time.sleep(max(due - time.monotonic(), 0))
    for rival in rivals:
        rival.kill()
        rival.wait()
"""


def findings_of(source, path):
    run_script(source, env={"STEPRING_DIR": str(path)})
    wait_until(lambda: stepring.open_run(path / "job").report()["state"] == "finished")
    return stepring.open_run(path / "job").report()["findings"]


def costliest_at(findings, step):
    found = [each for each in findings if any(a <= step <= b for a, b in each["steps"])]
    return max(found, key=lambda each: each["cost_s"])


def test_a_sleep_a_recompile_and_collections_are_told_apart(tmp_path, pauses):
    stalls = [each for each in findings_of(PAUSES, tmp_path) if each["type"] == "stall"]
    slept, compiled, collected = (costliest_at(stalls, step) for step in (20, 30, 40))
    assert (slept["cause"], compiled["cause"], collected["cause"]) == (None, "compile", "gc")
    assert "'x' size mismatch at index 0. expected 8, actual 9" in compiled["advice"]
    assert "generation 2" in collected["advice"]


def test_rivals_on_a_rank_s_core_are_the_cause_of_its_slowdown(tmp_path):
    finding = costliest_at(findings_of(RIVALS, tmp_path), 150)
    assert finding["cause"] == "cpu_contention", finding
    assert "on 1 core" in finding["advice"]
