"""Records the workers of a Ray Train v2 run."""

import os
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import wraps
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, Unpack

from stepring.adapters._patches import Method, Patches
from stepring.recording._attachment import Attachment
from stepring.recording._options import DEFAULT, GivenOptions, check_options, resolve_settings
from stepring.recording._recorder import Recorder
from stepring.recording._status import SKIPPED
from stepring.recording._warn import warn_once

__all__ = ["StepringCallback"]

_EXECUTION = "ray.train.v2._internal.execution"
_NOT_RECORDED = nullcontext()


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
        self._worker: _Worker | None = None

    @property
    def path(self) -> str | None:
        """The run directory, in a worker. Ray calls no hook of the driver's own copy."""
        return self._attachment.path

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_worker": None}

    def after_init_train_context(self) -> None:
        self.before_worker_shutdown()  # of an earlier context in this process
        try:
            context = import_module(f"{_EXECUTION}.context").get_train_context()
            if any(map(_is_recording, context.get_context_callbacks())):
                return
            options = self._options
            if resolve_settings(options, os.environ).sources["dir"] == DEFAULT:
                # Ray moves a worker into a temporary directory, where nobody would look.
                options = {**options, "dir": self._drivers_dir}
            self._attachment = Attachment(options)
            recorder = self._attachment.open(
                rank=context.get_world_rank(),
                run=context.get_experiment_name(),
                resource=_tags(context),
            )
            if recorder is not None:
                self._worker = _Worker(recorder, context)
        except Exception as error:
            warn_once("ray", f"cannot record this Ray Train worker, which goes on: {error!r}")
            self._attachment.close()

    def before_worker_shutdown(self) -> None:
        worker, self._worker = self._worker, None
        if worker is not None:
            worker.finish()
        self._attachment.close()

    def on_report(self) -> AbstractContextManager[None]:
        worker = self._worker
        return _NOT_RECORDED if worker is None else worker.report_span

    def on_checkpoint_sync(self) -> AbstractContextManager[None]:
        worker = self._worker
        return _NOT_RECORDED if worker is None else worker.sync_span

    def on_checkpoint_transfer(self) -> AbstractContextManager[None]:
        worker = self._worker
        return _NOT_RECORDED if worker is None else worker.transfer_span


class _Worker:
    """What no hook tells: whether a report has a checkpoint, and how the training function ends."""

    def __init__(self, recorder: Recorder, context: Any) -> None:
        self.report_span = recorder.span("RAY_REPORT")
        self.sync_span = recorder.span("RAY_CHECKPOINT_SYNC")
        self.transfer_span = recorder.span("RAY_CHECKPOINT_TRANSFER")
        self._recorder = recorder
        self._context = context
        self._runner = context.execution_context.training_thread_runner
        self._error: BaseException | None = None
        self._uploads: list[tuple[object, Future[Any]]] = []  # reported, and not yet begun
        patches = self._patches = Patches()
        patches.wrap(self._runner, "run", self._run)
        if not hasattr(context, "report_call_index"):
            patches.missing.append("report_call_index")
        elif patches.wrap(context, "_upload_checkpoint", self._upload):
            patches.wrap(context, "report", self._report)
        patches.warn_of_missing("ray", "Ray Train", "checkpoints or exceptions may not be recorded")

    def finish(self) -> None:
        self._patches.undo()
        error, self._error = self._error, None
        try:
            if error is None and (wrapped := self._runner.get_error()) is not None:
                error = getattr(wrapped, "_base_exc", wrapped)  # a background upload's
            if error is None and self._runner.is_running():
                self._recorder._mark_stopped()  # a peer failed, or the group is being resized
        except Exception as failure:
            warn_once("ray", f"cannot tell how this Ray Train worker ended: {failure!r}")
        # Ray kills the actor next, so no exit handler would close the program's own `start()`.
        self._recorder._release(error, everyone=True)

    def _run(self, run: Method, /, target: Method, *args: Any, **kwargs: Any) -> Any:
        """Records an exception at once: the shutdown comes too late to show who failed first."""

        @wraps(target)
        def watched() -> Any:
            try:
                return target()
            except BaseException as error:
                self._error = error
                self._recorder._status_after(error)
                raise

        return run(watched, *args, **kwargs)

    def _report(self, report: Method, /, *args: Any, **kwargs: Any) -> Any:
        checkpoint = args[1] if len(args) > 1 else kwargs.get("checkpoint")
        if checkpoint is None:
            return report(*args, **kwargs)
        mode = args[3] if len(args) > 3 else kwargs.get("checkpoint_upload_mode")
        recorder, reports = self._recorder, self._context.report_call_index
        step = recorder._step_or_latest(None)
        # Ray's own future hides a failure, so `_upload` completes this one.
        upload: Future[Any] = Future()
        self._uploads.append((checkpoint, upload))

        def announce(done: Future[Any]) -> None:
            if done.exception() is None:
                recorder.emit("CHECKPOINT_SAVED", step, path=done.result())

        in_background = False
        try:
            with ExitStack() as stack:
                saving = stack.enter_context(recorder.checkpoint(step))
                result = report(*args, **kwargs)
                if self._context.report_call_index == reports:  # dropped, as a peer has failed
                    stack.pop_all()
                    recorder._record("CHECKPOINT_SYNC_END", status=SKIPPED)
                elif getattr(mode, "name", None) == "ASYNC":
                    in_background = True
                    saving.until(upload)
        finally:
            if not in_background and (checkpoint, upload) in self._uploads:
                self._uploads.remove((checkpoint, upload))
        upload.add_done_callback(announce)
        return result

    def _upload(self, upload: Method, /, *args: Any, **kwargs: Any) -> Any:
        """This call holds all of Ray's tries, each of which is a transfer."""
        checkpoint = args[2] if len(args) > 2 else kwargs.get("checkpoint")
        if checkpoint is None:
            return upload(*args, **kwargs)
        entry = next((each for each in tuple(self._uploads) if each[0] is checkpoint), None)
        if entry is None:
            return upload(*args, **kwargs)
        self._uploads.remove(entry)
        try:
            result = upload(*args, **kwargs)
        except BaseException as error:
            entry[1].set_exception(error)
            raise
        entry[1].set_result(str(getattr(getattr(result, "checkpoint", None), "path", "")))
        return result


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


def _is_recording(callback: object) -> bool:
    return isinstance(callback, StepringCallback) and callback._worker is not None
