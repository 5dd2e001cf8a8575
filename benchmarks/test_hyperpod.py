"""What the HyperPod SDK's names cost the training loop."""

import stepring
from benchmarks.gates import Gate, Work
from stepring.hyperpod import ManualInstrumentor

SPANS = 300_000


def test_training_context_manager(measure, clock_call, monkeypatch):
    monkeypatch.setenv("STEPRING_RUN", "bench")
    monkeypatch.setenv("STEPRING_EXPORTERS", "none")
    monkeypatch.setenv("STEPRING_ON_FULL", "wait")
    manual = ManualInstrumentor.create()

    def loop(count):
        for _ in range(count):
            with manual.training_context_manager("BATCH"):
                pass

    try:
        done = measure(Work("training_context_manager", loop, SPANS), Gate(clock_call, 4))
    finally:
        manual.close()
    assert len(stepring.open_run("stepring-runs/bench").spans()["name"]) == done
