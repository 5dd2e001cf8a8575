"""Works out the spans of a plain PyTorch loop from the calls that it makes.

A fetch or a forward pass does not say whether it is training: only a backward pass does. What is
like the batches before it is recorded as it happens, and the rest in hindsight.
"""

import sys
import threading
import weakref
from collections.abc import Callable
from threading import get_ident
from time import monotonic_ns
from types import FrameType, FunctionType, ModuleType
from typing import Any

from stepring.adapters.torch._acts import Act, Call, Fetch, Pass
from stepring.adapters.torch._autograd import Autograd
from stepring.adapters.torch._batches import Batches, Repeat
from stepring.adapters.torch._collectives import record_collectives
from stepring.adapters.torch._modules import Model, Models
from stepring.adapters.torch._outermost import Outermost
from stepring.adapters.torch._undecided import Undecided, record_wait
from stepring.model import ABORTED, OK, SECOND, SKIPPED, UNFOLLOWED_THREAD
from stepring.recording import Around, Flag, Recorder, StepMachine, guarded, guarded_and_retried

_MOST_STRAYS = 64
_GRAD_ARGUMENTS = ("outputs", "inputs", "grad_outputs", "retain_graph", "create_graph")


class _NoModule:
    training = True


_NO_MODULE = _NoModule()


class Loop:
    """Follows one thread. Times are `monotonic_ns()`, with 0 for none."""

    def __init__(self, find_recorder: Callable[[], Recorder | None]) -> None:
        self.resting = Flag()  # a framework's adapter is recording its fit
        self._find_recorder = find_recorder
        self._models = Models()
        self._at_thread_end = threading.local()
        self._calls = Outermost({}, int)
        self.see_with(self._calls, Autograd())

    def see_with(self, calls: Outermost, autograd: Autograd) -> None:
        self._calls.unwatch()
        self._calls, self._autograd = calls, autograd
        self.forget()

    def forget(self) -> None:
        """Start afresh: the recorder is closing, or this is a forked child."""
        self._calls.leave()
        self._calls.unwatch()
        self._steps = StepMachine(self._recover)
        self._batches = Batches(self._steps, self._models)
        self._end_forward_on_return = self._calls.and_then(self._steps.end_phase)
        self._thread, self._shared = get_ident(), False  # another thread trains too
        self._busy = Flag()  # inside a call whose own calls are not phases
        self._retired = False  # the program records its own batches
        self._passes: dict[int, Pass] = {}  # by the id of the iterator
        self._fetches_before_step = False
        self._forget_calls()

    def _forget_calls(self) -> None:
        """Drop what is not yet recorded."""
        self._undecided = Undecided(self._steps, self._models, self._make_way)
        self._undecided.first_batch = not self._batches.count
        self._call: Call | Batches | None = None  # who is to hear when the latest call returned
        self._in_forward = False  # so a call is the open batch's
        self._strays = 0  # such calls since the last that had gradients
        self._step_frame: FrameType | None = None  # of the optimizer's step that is under way
        self._fetched_at = 0

    def _recover(self) -> None:
        self._calls.leave()
        self._forget_calls()
        self._batches.lose_track()
        if self._steps.recording and not (self.resting or self._retired):
            self._calls.watch()

    def rest(self) -> None:
        self._settle()
        self._calls.unwatch()

    @guarded_and_retried
    def _close(self, error: BaseException | None) -> None:
        if error is not None and self._steps.in_batch:
            self._end_batch(self._steps.status_after(error) or ABORTED)
        self._settle()
        self.forget()

    def _connect(self) -> bool:
        if not self._steps.recording and (recorder := self._find_recorder()) is not None:
            self._steps.join(recorder, self._close)
            record_collectives()
        return self._steps.recording

    def _is_ours(self) -> bool:
        """Whether batches are ours to record."""
        if self._retired or not (self._steps.recording or self._connect()):
            return False
        if not self._steps.program_records_batches():
            return True
        self._retired = True
        self._end_batch(SKIPPED)
        self._calls.leave()
        self._calls.unwatch()
        return False

    def _is_idle(self) -> bool:
        """Whether this is the thread that trains, and it is in no call that we are timing."""
        return not (self._busy or self.resting or self._step_frame) and get_ident() == self._thread

    def _is_in_call(self) -> bool:
        return self._call is not None and not self._calls.returned[0]

    def add_optimizer(self, optimizer: object, /, *args: object, **kwargs: object) -> Around:
        """The first sign of training. Opening now puts the rest of start-up in the record."""
        _, error = yield None
        if error is not None:
            return
        self._models.add_optimizer(optimizer)
        if self._busy or self.resting or self._step_frame or self._retired or self._is_in_call():
            return
        if get_ident() != self._thread and not self._take_over():
            return
        self._batches.renewed |= not self._in_forward
        self._undecided.first_batch = True
        if not _program_imports_stepring():  # or it may be about to give options of its own
            self._connect()
        self._calls.watch()

    def _take_over(self) -> bool:
        """Follow this thread from now on, unless the one that we follow is training."""
        batches, steps = self._batches, self._steps
        if any(each.ident == self._thread for each in threading.enumerate()):
            lately = self._shared and monotonic_ns() - batches.last < SECOND
            if lately or self._in_forward or self._is_in_call() or steps.phase or "DATA" in steps:
                return False
        self._settle()
        self._thread, batches.renewed = get_ident(), True
        token = vars(self._at_thread_end).setdefault("token", set())
        weakref.finalize(token, self._thread_ends, self._thread).atexit = False
        return True

    @guarded
    def _thread_ends(self, thread: int) -> None:
        """Only that thread can end its spans."""
        if thread == self._thread == get_ident() != threading.main_thread().ident:
            self._settle()

    def _follows_this_thread(self) -> bool:
        """It trains. If it cannot be followed, the record says so."""
        if get_ident() == self._thread:
            return True
        lately = self._batches.count and monotonic_ns() - self._batches.last < SECOND
        alive = any(each.ident == self._thread for each in threading.enumerate())
        if not (lately and alive) and self._take_over():
            return True
        if not self._shared and self._connect():
            self._shared = True
            self._steps.mark(UNFOLLOWED_THREAD)
        return False

    # The wait for input.

    def start_pass(self) -> Around:
        if self._is_idle():
            began = monotonic_ns()
            iterator, error = yield None
            if error is None:
                passes = {key: each for key, each in self._passes.items() if not each.is_over()}
                self._passes = passes | {id(iterator): Pass(iterator, began)}

    def fetch(self, iterator: object) -> Around:
        if self.resting or get_ident() != self._thread:
            return
        if self._step_frame:  # the step raised, or its closure reads a loader
            self._leave_step_that_raised()
        if self._busy or self._retired or self._step_frame:
            return
        source, steps, undecided = self._passes.get(id(iterator)), self._steps, self._undecided
        if source is None or source.iterator() is not iterator:
            source = self._passes[id(iterator)] = Pass(iterator)
        if self._call is not None:
            self._see_return()
        self._calls.unwatch()  # a data set's transforms may be modules
        grad = self._autograd.is_on()
        live = source.feeds and grad
        if live and (undecided.acts or undecided.aside):
            live = undecided.make_way_for_input()
        if steps.in_batch:
            live = self._fetch_in_batch(source, grad, live)
        start = 0 if live else source.began or monotonic_ns()
        if live and not steps.program_records("DATA"):
            steps.begin_fetch()
        _, error = yield self._busy
        if error is None:
            steps.end("DATA")
            undecided.source, undecided.item = source, undecided.item + 1
            source.in_step, source.batch = source.batch != self._batches.count, self._batches.count
            source.items += 1
        else:
            source.exhausted = True
            if "DATA" in steps:
                steps.end_fetch(error)
        source.began, self._fetched_at = 0, monotonic_ns()
        if not live:
            undecided.add_fetch(Fetch(start, self._fetched_at, source, error is None, grad))
        if steps.recorder is not None or self._models.optimizers:
            self._calls.watch()

    def _fetch_in_batch(self, source: Pass, grad: bool, live: bool) -> bool:
        """End the batch, unless the fetch is in the middle of it. Whether to record it now."""
        batches = self._batches
        if self._in_forward:
            evaluates = any(each.trains_in and not each.is_training() for each in batches.called)
            inside = source.feeds or (grad and not evaluates)
        elif batches.stepped:
            calls = (each for each in self._undecided.acts if type(each) is Call and each.grad)
            if (models := [c.model for c in calls if c.model]) and batches.awaits_optimizer(
                *models
            ):
                return False  # their backward pass will tell
            other = source is not batches.source and not source.began and batches.source
            inside = live and bool(other) and batches.awaits_optimizer()
        else:
            inside = live and self._fetches_before_step
        if not inside:
            self._end_batch()
            return live
        batches.end_forward(monotonic_ns())
        batches.fetched = source.feeds = True
        return True

    # Forward passes.

    def forward(self, module: Any, args: object = None) -> None:
        if self._busy or self.resting or self._step_frame or get_ident() != self._thread:
            return
        self._calls.enter(sys._getframe(1), self._begin_call(module))

    def call_compiled(self, module: object, /, *args: object, **kwargs: object) -> Around:
        """A compiled module warns if it finds a global hook, so we stop watching meanwhile."""
        if not self._is_idle() or self._calls.unwatch() is None:
            return
        on_return = self._begin_call(module)
        self._calls.returned[0] = 0
        _, error = yield None
        on_return(None) if error is None else self._calls.watch()

    def _begin_call(self, module: Any) -> Callable[[Any], object]:
        if self._call is not None:
            self._see_return()
        model, autograd, batches = self._models.of(module), self._autograd, self._batches
        grad = autograd.is_on() or autograd.will_recompute()
        if model is not None:
            grad = grad and model.trainable
        now = monotonic_ns()
        if self._in_forward:
            self._strays = 0 if grad and module.training else self._strays + (model is not None)
            if self._strays > _MOST_STRAYS and not batches.passes:  # its backward pass was left out
                self._end_batch()
        elif grad and model and model.trains_in is module.training and self._is_as_usual():
            self._join_batch(len(self._undecided.acts), model)
        if not self._in_forward:
            mode = bool(module.training)
            self._call = self._undecided.add_call(now, model, grad, mode, autograd.next_node())
            return self._calls.on_return
        if grad and model in batches.called:
            batches.repeats.append(Repeat(now, autograd.next_node(), batches.last))
        elif grad and model is not None:
            batches.called.append(model)
            model.trains_in = module.training if model.trains_in is None else model.trains_in
        batches.call(now, 0)
        self._call = batches
        early = batches.ends_at_returns()
        return self._end_forward_on_return if early else self._calls.on_return

    def _is_as_usual(self) -> bool:
        """Whether a call like training's comes where one did: after a fetch, if there was one."""
        undecided = self._undecided
        has_input = undecided.source or not self._batches.had_input or self._steps.in_batch
        return bool(has_input) and not undecided.in_doubt

    def _see_return(self) -> None:
        call, self._call, end = self._call, None, self._calls.leave()
        if type(call) is Call:
            call.end = end
        else:
            self._batches.returned = self._batches.last = end

    # Batches.

    def _join_batch(self, head: int, model: Model | None, since: int = 0) -> bool:
        """The undecided acts from `head` on train. Record them, in the open batch or a new one."""
        undecided, steps, batches = self._undecided, self._steps, self._batches
        if not self._is_ours():
            self._forget_calls()
            return False
        acts = None
        if undecided.acts or undecided.aside or undecided.earlier:
            acts = undecided.take_batch(head, model)
        if steps.in_batch:
            models = [each.model for each in acts or () if type(each) is Call and each.grad]
            if not batches.goes_on_with([each for each in (*models, model) if each is not None]):
                self._end_batch()
        if acts:
            self._record_in_hindsight(acts, model)
        if not steps.in_batch:
            batches.begin(since, undecided.source, model)
            undecided.source = None
        self._in_forward, self._strays = True, 0
        return True

    def _record_in_hindsight(self, acts: list[Act], model: Model | None) -> None:
        steps, batches, undecided = self._steps, self._batches, self._undecided
        for act in acts:
            if isinstance(act, Fetch):
                batches.end_forward(act.start)
                batches.fetched = act.source.feeds = True
                if act.got:
                    record_wait(steps, act)
                continue
            if not steps.in_batch:
                batches.begin(act.start, act.source, model)
                undecided.source = undecided.source if undecided.item != act.item else None
            batches.call(act.start, act.start)
            batches.returned = batches.last = act.end
            if act.grad and act.model is not None:
                act.model.trains_in = act.training
                batches.called += [act.model] * (act.model not in batches.called)

    def _begin_learning(self, phase: str, outputs: object = None) -> bool:
        """A backward pass or an optimizer's step shows that this is a training batch."""
        if self._step_frame:
            self._leave_step_that_raised()
        if self.resting or self._retired or (self._busy and self._shared):
            return False
        if self._busy or self._step_frame or not self._follows_this_thread():
            return False
        if self._call is not None:
            self._see_return()
        steps, batches = self._steps, self._batches
        if not self._in_forward and not self._learn_in_hindsight(phase, outputs):
            return False
        if not batches.passes and not self._is_ours():
            return False
        if batches.repeats:
            batches.leave_out_unused(self._autograd, outputs)
        if batches.returned:
            batches.end_forward(monotonic_ns())
        self._in_forward = self._undecided.first_batch = False
        batches.passes += 1
        self._calls.unwatch()
        return steps.begin_phase(phase) or steps.begin(phase)

    def _learn_in_hindsight(self, phase: str, outputs: object) -> bool:
        undecided, steps, batches = self._undecided, self._steps, self._batches
        calls = [each for each in undecided.acts if type(each) is Call and each.model is not None]
        if phase == "OPTIMIZER" and (steps.in_batch or (batches.passes and not batches.stepped)):
            # It uses the gradients of the last batch, even if that has been ended.
            self._fetches_before_step |= not steps.in_batch and undecided.source is not None
            if calls or undecided.aside:
                undecided.settle()
            return True
        again = batches.called and not (calls or batches.stepped or undecided.aside)
        if again and (steps.in_batch or (batches.passes and undecided.source is not None)):
            self._fetches_before_step |= not steps.in_batch
            return True  # another loss of the same forward pass
        head = undecided.first_to_feed(self._autograd, outputs)
        first = undecided.acts[head] if head < len(undecided.acts) else None
        model = first.model if type(first) is Call else None
        unseen = not calls and phase == "BACKWARD"  # it is in a compiled function, or has no module
        since = self._fetched_at if unseen and undecided.source is not None else 0
        if not self._join_batch(head, model, since):
            return False
        undecided.blind = unseen
        if since and steps.phase is None:
            steps.begin_phase("FORWARD", since)
        return True

    def backward(self, /, *args: object, **kwargs: object) -> Around:
        if self._begin_learning("BACKWARD", args[0] if args else kwargs.get("tensors")):
            batches = self._batches
            steps_before = len(batches.stepped)
            _, error = yield self._busy
            if error is None:
                self._steps.end("BACKWARD")
            batches.last = monotonic_ns()
            if error is not None:
                self._end_batch(self._steps.status_after(error))
            elif len(batches.stepped) > steps_before and batches.is_complete():
                self._end_batch()
            self._calls.watch()

    def grad(self, /, *args: object, **kwargs: object) -> Around | None:
        """A backward pass if it is for the weights and no other runs through it, else a call."""
        given = dict(zip(_GRAD_ARGUMENTS, args, strict=False)) | kwargs
        optimized = bool(self._models.optimizers)
        trains = self._autograd.are_weights(given.get("inputs"), optimized)
        if self._is_in_call():
            return None
        if trains and not given.get("create_graph"):
            return self.backward(given.get("outputs"))
        return self.call_compiled(_NO_MODULE)

    def pipeline_step(self, training: bool) -> Around:
        """All its microbatches are one batch, which begins before the stage waits for any."""
        if self._step_frame:
            self._leave_step_that_raised()
        if self._busy or self.resting or self._step_frame or not self._follows_this_thread():
            return
        if self._call is not None:
            self._see_return()
        batches, undecided = self._batches, self._undecided
        if batches.passes or not training:
            self._end_batch()
        if not training:
            call = undecided.add_evaluation(monotonic_ns())
        elif self._in_forward or self._join_batch(len(undecided.acts), None):
            batches.end_forward(monotonic_ns())
            batches.passes += 1
            self._in_forward = undecided.first_batch = False
        else:
            return
        self._calls.unwatch()
        _, error = yield self._busy
        if training:
            batches.last = monotonic_ns()
        else:
            call.end = monotonic_ns()
        if error is not None:
            self._end_batch(self._steps.status_after(error))
        self._calls.watch()

    def begin_step(self, optimizer: object, args: object, kwargs: object) -> None:
        if self._begin_learning("OPTIMIZER"):
            self._step_frame = sys._getframe(1)

    def end_step(self, optimizer: object, args: object, kwargs: object) -> None:
        if not self._step_frame:
            if (
                self._steps.phase == "BACKWARD" and not self._shared
            ):  # a hook steps it, on any thread
                self._batches.stepped.append(id(optimizer))
        elif get_ident() == self._thread:
            self._batches.stepped.append(id(optimizer))
            if sys._getframe(1) is self._step_frame:  # else one optimizer is inside another
                self._leave_step(OK)
                if self._batches.is_complete():
                    self._end_batch()

    def _leave_step_that_raised(self) -> None:
        """No hook says so, but its frame is no longer on the stack."""
        frame: FrameType | None = sys._getframe()
        while frame is not None and frame is not self._step_frame:
            frame = frame.f_back
        if frame is None and get_ident() == self._thread:
            self._end_batch(ABORTED)

    def _leave_step(self, status: int) -> None:
        self._step_frame = None
        self._steps.end_phase(status)
        self._batches.last = monotonic_ns()
        self._calls.watch()

    def _end_batch(self, status: int | None = None) -> None:
        if self._step_frame:
            self._leave_step(status or ABORTED)
        self._in_forward = False
        self._batches.end(status)

    def _make_way(self) -> bool:
        self._end_batch()
        return not self._retired and self._connect()

    def _settle(self) -> None:
        """End what is open, each span when it was last seen at work."""
        if self._call is not None:
            self._see_return()
        self._end_batch()
        self._undecided.settle()

    # Checkpoints: what `Saves` needs of a loop.

    def before_save(self) -> tuple[StepMachine, Flag] | None:
        """Where to record a save that begins now, and the flag to hold meanwhile, if it is ours."""
        steps = self._steps
        left_alone = self._retired or steps.program_records("CHECKPOINT")
        if left_alone or not steps.recording or not self._is_idle():
            return None
        if not self._is_in_call():
            if self._call is not None:
                self._see_return()
            if self._in_forward:
                self._batches.end_forward(monotonic_ns())
            else:
                self._end_batch()
                self._undecided.settle(but_training=True)
        return steps, self._busy


def _program_imports_stepring() -> bool:
    for value in list(getattr(sys.modules.get("__main__"), "__dict__", {}).values()):
        if issubclass(type(value), ModuleType | type | FunctionType):
            home = vars(value).get("__name__") or getattr(value, "__module__", None)
            if isinstance(home, str) and home.partition(".")[0] == "stepring":
                return True
    return False
