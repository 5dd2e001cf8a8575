"""Ray Train's real worker, in this process. Only what needs a cluster is replaced."""

import pickle
from types import SimpleNamespace

import ray
import ray.train
from ray.train.v2._internal import constants
from ray.train.v2._internal.execution import context, train_fn_utils
from ray.train.v2._internal.execution.storage import StorageContext
from ray.train.v2._internal.execution.worker_group.worker import RayTrainWorker


def without_a_cluster(monkeypatch):
    """Many of Ray's calls start a cluster, which reaches for the network. This stops them all."""

    def refuse(*args, **kwargs):
        raise AssertionError("this would have started a Ray cluster")

    monkeypatch.setattr(ray, "init", refuse)
    monkeypatch.setattr(ray, "get", lambda value: value)
    monkeypatch.setenv(constants.ENABLE_WORKER_STRUCTURED_LOGGING_ENV_VAR, "0")
    monkeypatch.setenv(constants.ENABLE_PRINT_PATCH_ENV_VAR, "0")
    monkeypatch.setattr(context, "_train_context", None)
    monkeypatch.setattr(train_fn_utils, "_train_fn_utils", None)


class Worker:
    """Drives a worker as Ray's controller does. `barrier` stands for the actor that ranks share."""

    def __init__(
        self,
        storage,
        *callbacks,
        rank=0,
        local_rank=0,
        world_size=None,
        barrier=lambda data, **_: data,
    ):
        config = ray.train.RunConfig(name="tuning", callbacks=list(callbacks))
        self.run = context.TrainRunContext(config, None, ray.train.ScalingConfig(), None, None)
        self.callbacks = self.send(config.callbacks)
        self.actor = RayTrainWorker()
        self.actor.init_train_context(
            self.run,
            context.DistributedContext(rank, world_size or rank + 1, local_rank, local_rank + 1, 0),
            SimpleNamespace(broadcast_from_rank_zero=SimpleNamespace(remote=barrier)),
            StorageContext(str(storage), config.name),
            self.callbacks,
            controller_actor=None,
        )
        self.context = context.get_train_context()
        # Ray's pool belongs to the class, and the first training function to end shuts it down.
        self.context.checkpoint_upload_threadpool = context.ThreadPoolExecutor(1)
        self.reports = self.context.get_result_queue()
        self.reports.maxsize = 0  # there is no controller to take each in turn
        self.runner = self.context.execution_context.training_thread_runner

    def send(self, callbacks):
        return pickle.loads(pickle.dumps(callbacks))

    @property
    def path(self):
        return self.callbacks[0].path

    def start(self, function):
        self.actor.run_train_fn(SimpleNamespace(get=lambda: function))

    def join(self):
        self.runner._thread.join()

    def train(self, function):
        """Run `function` to its end, shut down, and return the error that Ray saw."""
        self.start(function)
        self.join()
        self.actor.shutdown()
        return self.runner.get_error()
