"""Decides which batch a fetch, a call or a backward pass belongs to.

A fetch or a forward pass does not say whether it is training: only a backward pass does. What is
like the batches before it is recorded as it happens, and the rest in hindsight.
"""

from threading import get_ident
from time import monotonic_ns
from types import FrameType
from typing import Any

from stepring.adapters.torch.loop._acts import Act, Call, Fetch, Pass
from stepring.adapters.torch.loop._batches import Repeat
from stepring.adapters.torch.loop._follower import Follower
from stepring.adapters.torch.loop._inputs import UNKNOWN, size_of
from stepring.adapters.torch.loop._modules import Model
from stepring.adapters.torch.loop._undecided import record_wait

_MOST_STRAYS = 64


class Inference(Follower):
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

    def _begin_call(self, module: Any, inputs: object, frame: FrameType | None) -> None:
        if self._call is not None:
            self._see_return()
        model, autograd, batches = self._models.of(module), self._autograd, self._batches
        grad = autograd.is_on()
        if grad and self.work.needs_calls:
            self.work.called(module, inputs)
        grad = grad or autograd.will_recompute()
        if model is not None:
            grad = grad and model.trainable
        now = monotonic_ns()
        if self._in_forward:
            self._strays = 0 if grad and module.training else self._strays + (model is not None)
            if self._strays > _MOST_STRAYS and not batches.passes:  # its backward pass was left out
                self._end_batch()
        elif grad and model and model.trains_in is module.training and self._is_as_usual(model):
            self._join_batch(len(self._undecided.acts), model, 0, inputs)
        if not self._in_forward:
            mode, node = bool(module.training), autograd.next_node()
            size = UNKNOWN if model is None else size_of(inputs)
            self._call = self._undecided.add_call(now, model, grad, mode, node, size)
            self._calls.enter(frame, None)
            return
        if grad and model in batches.called:
            batches.repeats.append(Repeat(now, autograd.next_node(), batches.last))
        elif grad and model is not None:
            batches.called.append(model)
            model.trains_in = module.training if model.trains_in is None else model.trains_in
        batches.call(now, 0)
        self._call = batches
        early = batches.pauses and batches.ends_at_returns()
        self._calls.enter(frame, self._steps if early else None)

    def _see_call_in_step(self, module: Any, inputs: object) -> None:
        """A closure's call is no phase, but it shows what training's calls are like."""
        if (model := self._models.of(module)) is not None and self._autograd.is_on():
            model.trains_in = bool(module.training)
            self._doubts.add_training(size_of(inputs))
            self._calls.unwatch()

    def _is_as_usual(self, model: Model) -> bool:
        """Whether a call like training's comes where one did: after a fetch, if there was one."""
        undecided, batches = self._undecided, self._batches
        if undecided.in_doubt:
            return False
        if undecided.source or not batches.had_input:
            return True
        # After its step a batch may be open only because an idle optimizer has yet to take one.
        return self._steps.in_batch and (not batches.stepped or batches.awaits_optimizer(model))

    def _join_batch(
        self, head: int, model: Model | None, since: int = 0, inputs: object = None
    ) -> bool:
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
            if not batches.goes_on_with([each for each in (*models, model) if each], inputs):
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
        if self.resting or self._retired or self._busy or self._step_frame:
            return False
        if get_ident() != self._thread and not self._follows_this_thread():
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
        if phase == "OPTIMIZER" and steps.in_batch and not (undecided.acts or undecided.aside):
            return True  # as is usual, nothing came between the backward pass and the step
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
