"""What the Ray Train callback adds to a report that has no checkpoint.

A real report is a round trip to an actor. So this makes only its calls to the callback and to the
wrappers, on Ray's real context. No cluster is started.
"""

import support.ray_import  # noqa: F401

# isort: split
import ray
from ray.train.v2._internal.execution import context
from ray.train.v2._internal.execution.worker_group.thread_runner import ThreadRunner

from benchmarks.gates import Gate, Work
from stepring.adapters.ray import StepringCallback

REPORTS = 50_000


class IdleContext(context.TrainContext):
    def __init__(self, callback):
        config = ray.train.RunConfig(callbacks=[callback])
        self.train_run_context = context.TrainRunContext(config, None, None, None, None)
        self.distributed_context = context.DistributedContext(0, 1, 0, 1, 0)
        self.execution_context = context.ExecutionContext(None, None, ThreadRunner(), [callback])
        self.callback = callback

    def report(self, metrics, checkpoint):
        with self.callback.on_report():
            with self.callback.on_checkpoint_sync():
                pass
            self._upload_checkpoint("", metrics, checkpoint)


def test_callback(recorder, journalled, measure, sdk_span, monkeypatch):
    monkeypatch.delattr(ray, "init")  # so that nothing can start a cluster
    callback = StepringCallback()
    idle = IdleContext(callback)
    monkeypatch.setattr(context, "_train_context", idle)
    callback.after_init_train_context()

    def loop(count):
        for _ in range(count):
            idle.report(None, None)

    done = measure(Work("Ray Train callback, a report", loop, REPORTS), Gate(sdk_span, 1 / 4))

    counts = {row["name"]: row["count"] for row in journalled()["spans"]}
    assert counts == {"RAY_REPORT": done, "RAY_CHECKPOINT_SYNC": done}
    callback.before_worker_shutdown()  # or the next benchmark would join this recorder
