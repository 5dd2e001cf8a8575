"""Decides which batch a fetch, a call or a backward pass belongs to.

A fetch or a forward pass does not say whether it is training: only a backward pass does. What is
like the batches before it is recorded as it happens, by `LoopBase`, and the rest here in hindsight.
"""

from time import monotonic_ns
from typing import Any

from stepring.adapters.torch.loop._acts import Act, Call, Fetch, Pass
from stepring.adapters.torch.loop._follower import Follower
from stepring.adapters.torch.loop._inputs import UNKNOWN, size_of
from stepring.adapters.torch.loop._modules import Model
from stepring.adapters.torch.loop._undecided import record_wait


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

    def _hold_call(
        self, start: int, module: Any, model: Model | None, grad: bool, inputs: object
    ) -> Call:
        """It is not yet known whether this call trains."""
        mode, node = bool(module.training), self._autograd.next_node()
        size = UNKNOWN if model is None else size_of(inputs)
        return self._undecided.add_call(start, model, grad, mode, node, size)

    def _see_call_in_step(self, module: Any, inputs: object) -> None:
        """A closure's call is no phase, but it shows what training's calls are like."""
        if (model := self._models.of(module)) is not None and self._autograd.is_on():
            model.trains_in = bool(module.training)
            self._doubts.add_training(size_of(inputs))
            self._calls.unwatch()

    def _take_acts(self, head: int, model: Model | None, inputs: object) -> None:
        """Record those from `head` on, which train. The open batch ends, unless they are its."""
        undecided, steps, batches = self._undecided, self._steps, self._batches
        acts = None
        if undecided.acts or undecided.aside or undecided.earlier:
            acts = undecided.take_batch(head, model)
        if steps.in_batch:
            models = [each.model for each in acts or () if type(each) is Call and each.grad]
            if not batches.goes_on_with([each for each in (*models, model) if each], inputs):
                self._end_batch()
        if acts:
            self._record_in_hindsight(acts, model)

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
            batches.call(act.start)
            batches.returned = batches.last = act.end
            if act.grad and act.model is not None:
                act.model.trains_in = act.training
                batches.called += [act.model] * (act.model not in batches.called)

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
