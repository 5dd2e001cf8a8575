"""Records the workers of a Ray Train v2 run."""

import os
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Unpack

from stepring._warn import warn_once
from stepring.adapters.ray._worker import Worker
from stepring.config import DEFAULT, GivenOptions, check_options, resolve_settings
from stepring.recording import Attachment, guarded, guarded_and_retried

__all__ = ["StepringCallback"]

_EXECUTION = "ray.train.v2._internal.execution"
_gives_a_span = partial(guarded, default=nullcontext())


def _ray_bases() -> tuple[type, ...]:
    """Ray finds a callback's hooks by its base classes, which are developer API and may move."""
    if find_spec("ray") is None:
        raise ModuleNotFoundError(
            "StepringCallback needs the `ray` extra: pip install 'ray[train]'", name="ray"
        )
    train = import_module("ray.train")
    try:
        hooks = import_module(f"{_EXECUTION}.callback")
        return hooks.WorkerCallback, hooks.TrainContextCallback
    except (ImportError, AttributeError) as error:
        warn_once("ray", f"cannot record this version of Ray Train, which goes on: {error}")
        return (getattr(train, "UserCallback", object),)  # so that RunConfig still takes it


if TYPE_CHECKING:
    _Callback = Any
else:

    class _Callback(*_ray_bases()):
        pass


class StepringCallback(_Callback):  # type: ignore[misc]
    """Give it to `RunConfig(callbacks=[...])`. The options are those of `stepring.start()`."""

    def __init__(self, **options: Unpack[GivenOptions]) -> None:
        self._attachment = Attachment(options)
        self._options = check_options(options)
        self._drivers_dir = resolve_settings(self._options, os.environ).options.dir
        self._worker = Worker()

    @property
    def path(self) -> str | None:
        """The run directory, in a worker. Ray calls no hook of the driver's own copy."""
        return self._attachment.path

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_worker": None}

    def __setstate__(self, state: dict[str, object]) -> None:
        self.__dict__.update(state, _worker=Worker())

    @guarded_and_retried
    def after_init_train_context(self) -> None:
        worker = self._worker = self._worker.renewed()
        context = import_module(f"{_EXECUTION}.context").get_train_context()
        ours = [
            each for each in context.get_context_callbacks() if isinstance(each, StepringCallback)
        ]
        if any(each._worker.steps.recording for each in ours if each is not self):
            return
        if not worker.steps.recording:  # else this is the second try
            options = self._options
            if resolve_settings(options, os.environ).sources["dir"] == DEFAULT:
                # Ray moves a worker into a temporary directory, where nobody would look.
                options = {**options, "dir": self._drivers_dir}
            self._attachment = Attachment(options)
        if worker.steps.open(
            self._attachment,
            rank=context.get_world_rank(),
            run=context.get_experiment_name(),
            resource=_tags(context),
            # Ray puts these two in the environment only later.
            local_rank=context.get_local_rank(),
            world_size=context.get_world_size(),
        ):
            worker.set_up(context)

    @guarded_and_retried
    def before_worker_shutdown(self) -> None:
        self._worker.close()

    @_gives_a_span
    def on_report(self) -> AbstractContextManager[None]:
        return self._worker.report_span

    @_gives_a_span
    def on_checkpoint_sync(self) -> AbstractContextManager[None]:
        return self._worker.sync_span

    @_gives_a_span
    def on_checkpoint_transfer(self) -> AbstractContextManager[None]:
        return self._worker.transfer_span


def _tags(context: Any) -> dict[str, str]:
    """The tags of Ray's own worker metrics."""
    tags = {
        "ray_train_run_name": context.get_experiment_name(),
        "ray_train_run_id": context.train_run_context.run_id,
        "ray_train_worker_world_rank": context.get_world_rank(),
    }
    ray = import_module("ray")
    if ray.is_initialized():  # or asking would start a cluster
        tags["ray_train_worker_actor_id"] = ray.get_runtime_context().get_actor_id()
    return {name: str(value) for name, value in tags.items() if value is not None}
