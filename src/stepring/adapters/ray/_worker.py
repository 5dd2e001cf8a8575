"""What no hook tells: whether a report has a checkpoint, and how the training function ends."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from stepring.adapters._fit import Fit
from stepring.adapters._writes import Writes
from stepring.model import OK, SKIPPED
from stepring.recording import Around, guarded, on_error


class Worker(Fit):
    def __init__(self) -> None:
        super().__init__()
        self._forget_spans()
        self._runner: Any = None
        self._error: BaseException | None = None
        self._uploads = Writes()  # Ray's own future hides a failure

    def _forget_spans(self) -> None:
        nothing: AbstractContextManager[None] = nullcontext()
        self.report_span = self.sync_span = self.transfer_span = nothing

    def _hook(self, *parts: Any) -> None:
        (context,), recorder, patches = parts, self.steps.recorder, self.patches
        assert recorder is not None
        self.report_span = recorder.span("RAY_REPORT")
        self.sync_span = recorder.span("RAY_CHECKPOINT_SYNC")
        self.transfer_span = recorder.span("RAY_CHECKPOINT_TRANSFER")
        self._context, self._runner = context, context.execution_context.training_thread_runner
        patches.wrap(self._runner, "run", self._run)
        if not hasattr(context, "report_call_index"):
            patches.missing.append("report_call_index")
        elif patches.wrap(context, "_upload_checkpoint", self._upload):
            patches.wrap(context, "report", self._report)
        patches.warn_of_missing("ray", "Ray Train", "checkpoints or exceptions may not be recorded")

    def close(self, error: BaseException | None = None) -> None:
        self._forget_spans()
        if self._runner is not None and self._error is None:
            self._ask_runner()
        # Ray kills the actor next, so no exit handler would close the program's own `start()`.
        self.steps.close(self._error, everyone=True)
        self._runner = self._error = None
        super().close()

    @guarded
    def _ask_runner(self) -> None:
        if (wrapped := self._runner.get_error()) is not None:
            self._error = getattr(wrapped, "_base_exc", wrapped)  # a background upload's
        elif self._runner.is_running():
            self.steps.mark_stopped()  # a peer failed, or the group is being resized

    def _run(self, target: Any, /, *args: Any, **kwargs: Any) -> Around:
        yield (on_error(target, self._fail), *args), kwargs

    def _fail(self, error: BaseException) -> None:
        """Records it at once: the shutdown comes too late to show who failed first."""
        self._error = error
        self.steps.status_after(error)

    def _report(self, /, *args: Any, **kwargs: Any) -> Around | None:
        checkpoint = args[1] if len(args) > 1 else kwargs.get("checkpoint")
        if checkpoint is None:
            return None
        mode = args[3] if len(args) > 3 else kwargs.get("checkpoint_upload_mode")
        return self._save(checkpoint, in_background=getattr(mode, "name", None) == "ASYNC")

    def _save(self, checkpoint: object, *, in_background: bool) -> Around:
        def path() -> object:
            return getattr(getattr(upload.result(), "checkpoint", None), "path", "")

        steps, reports = self.steps, self._context.report_call_index
        if not steps.begin_checkpoint():
            return
        upload = self._uploads.expect(id(checkpoint))
        _, error = yield None
        status = steps.status_after(error)
        if status == OK and self._context.report_call_index == reports:
            status = SKIPPED  # dropped, as a peer has failed
        if status == OK and in_background:
            steps.end_checkpoint(OK, background=upload, path=path)
        else:
            self._uploads.expected.pop(upload, None)
            uploaded = upload.done() and upload.exception() is None
            steps.end_checkpoint(status, path=path if uploaded else None)

    def _upload(self, /, *args: Any, **kwargs: Any) -> Around | None:
        """This call holds all of Ray's tries, each of which is a transfer."""
        checkpoint = args[2] if len(args) > 2 else kwargs.get("checkpoint")
        return None if checkpoint is None else self._uploads.follow(id(checkpoint))
