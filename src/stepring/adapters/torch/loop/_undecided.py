"""Holds the fetches and calls of which it is not yet known whether they train, and sorts them.

A batch is the calls that feed a backward pass, and those that lead up to them on the same input.
All other calls of models are set aside, as VALIDATION or INFERENCE.
"""

from collections.abc import Callable
from typing import Any

from stepring.adapters.torch.loop._acts import Act, Call, Fetch, Pass, Streak
from stepring.adapters.torch.loop._autograd import Autograd
from stepring.adapters.torch.loop._doubts import Doubts, Evidence
from stepring.adapters.torch.loop._inputs import UNKNOWN
from stepring.adapters.torch.loop._modules import Model, Models
from stepring.model import INFERENCE, OK
from stepring.recording import StepMachine, UndecidedBase

_MOST_ACTS = 4096
# How often one model may be called on the way to a batch. More is a rollout or an evaluation.
_LEAD_UP, _TEACHERS_FIRST_LEAD_UP, _LOSSES_SUMMED = 2, 16, 16


class Undecided(UndecidedBase):
    def __init__(
        self, steps: StepMachine, models: Models, doubts: Doubts, end_batch: Callable[[], bool]
    ) -> None:
        """`end_batch` makes way for a span that is no part of one, and says if any is recorded."""
        self.acts: list[Act] = []
        self.source: Pass | None = None
        self.first_batch = True
        self.blind = False  # the last batch's calls were not seen, so evaluation's may not be
        self._steps, self._models, self._end_batch = steps, models, end_batch
        self._doubts, self._evidence = doubts, Evidence()
        self._streaks: dict[Model | None, Streak] = {}
        self.earlier: set[Model | None] = set()  # called, but little, before the last batch
        self._latest: Act | None = None  # in that span
        self._loader: Pass | None = None  # its own

    def add_fetch(self, start: int, end: int, source: Pass, got: bool, grad: bool) -> None:
        self.acts.append(Fetch(start, end, source, got, grad))
        self.in_doubt |= not source.feeds
        if not got and not source.feeds and not any(map(_may_train, self.acts)):
            self._end_of_loader(source)
        if len(self.acts) > _MOST_ACTS:
            self._set_aside(_MOST_ACTS // 2)

    def _end_of_loader(self, source: Pass) -> None:
        calls = (each for each in self.acts if type(each) is Call and each.model)
        if self.blind or any(each.source is source for each in calls):
            self._set_aside(len(self.acts))
        if source is self._loader:
            self._set_aside(len(self.acts))
            if source.used >= source.items:  # or it looks ahead, and its last items are to come
                self.end_aside()
                self.source = None

    def add_call(
        self, start: int, model: Model | None, grad: bool, mode: bool, node: int, size: int
    ) -> Call:
        source, item = self.source, self.item
        if source is not None and source.iterator() is None and source.called_in:
            source = self.source = None  # the loop over it has been left
        elif source is not None:
            source.called_in = source.iterator() is not None
        streak = self._streaks.get(model)
        if streak is None or streak.source is not source:
            streak = self._streaks[model] = Streak(source, item)
        streak.count += 1
        streak.reads_on |= streak.item != item
        call = Call(start, start, model, grad, mode, source, item, node, streak, size)
        self.acts.append(call)
        if model is None:
            if self.aside and len(self.acts) == 1 and (source or not grad):  # a loss or a metric
                self._set_aside(1)
        elif grad:
            self.in_doubt = True
            if streak.reads_on and (streak.count > _LOSSES_SUMMED or not _may_train(call)):
                self._set_aside(self._start_of_input(len(self.acts) - 1))
        elif streak.reads_on or (
            streak.count > self._most_lead_up(model, source) and not any(map(_may_train, self.acts))
        ):
            self._set_aside(len(self.acts))
        if len(self.acts) > _MOST_ACTS:
            self._set_aside(_MOST_ACTS // 2)
        return call

    def first_to_feed(self, autograd: Autograd, outputs: Any) -> int:
        """The place of the first call that a backward pass runs through, or else the end."""
        calls = [(at, each) for at, each in enumerate(self.acts) if type(each) is Call]
        if not any(each.grad and each.model for _, each in calls):  # one may have been unfrozen
            for model in {each.model for _, each in calls if each.model and not each.model.helps}:
                model.look()
            return len(self.acts)
        calls = [(at, each) for at, each in calls if each.grad and each.model]
        node = autograd.first_node(outputs, calls[0][1].node) if len(calls) > 1 else None
        if node is None:
            last = len(self.acts) if outputs is None else calls[-1][0]
            return next((at for at, each in calls if _may_train(each)), last)
        return max(at for at, each in calls if each.node <= node)

    def take_batch(self, head: int, model: Model | None) -> list[Act]:
        """The acts of a batch whose first call to feed it is at `head`. The rest are set aside."""
        self.first_batch |= model is not None and model.trains_in is None
        self._set_aside(self._start_of_batch(head))
        self.earlier = {model for model, each in self._streaks.items() if each.count <= _LEAD_UP}
        if self.aside == INFERENCE and self.source is not None:  # generation began on its item
            self.source.feeds |= self._latest is not None and self._latest.source is self.source
        self.end_aside()
        acts, self.acts, self.in_doubt = self.acts, [], False
        for each in acts:
            if type(each) is not Call or each.model is None:
                continue
            if each.grad:
                self._doubts.add_training(each.size)
            else:
                each.model.helps = min(each.streak.count, _TEACHERS_FIRST_LEAD_UP)
        self._streaks.clear()
        return acts

    def make_way_for_input(self) -> bool:
        """Before a wait for training's input. False if calls may be leading up to a batch."""
        self.item += 1
        start = self._start_of_batch(len(self.acts))
        self.item -= 1
        if self.in_doubt and any(map(_may_train, self.acts)):
            return False
        if any(type(each) is Call and each.model for each in self.acts[start:]):
            return False
        self.settle()
        return True

    def add_evaluation(self, start: int) -> Call:
        """A call that is known to be one."""
        call = self.add_call(start, Model(self), False, False, 0, UNKNOWN)
        call.streak.reads_on = True
        self._set_aside(len(self.acts))
        return call

    def settle(self, *, but_training: bool = False) -> None:
        """No backward pass will come for the calls so far, or for those unlike training's."""
        calls = [at for at, each in enumerate(self.acts, 1) if type(each) is Call]
        if but_training and calls and _may_train(self.acts[-1]):
            calls = [self._start_of_batch(len(self.acts) - 1)]
        self._set_aside(max(calls, default=0))
        self.end_aside()
        self._streaks.clear()
        if not but_training:
            self._set_aside(len(self.acts))

    def _start_of_batch(self, head: int) -> int:
        acts = self.acts
        first = acts[head] if head < len(acts) else None
        item, source = (
            (first.item, first.source) if type(first) is Call else (self.item, self.source)
        )
        start = head
        for at in range(head - 1, -1, -1):
            act = acts[at]
            if type(act) is Fetch:
                if act.source is not source and act.source.is_spent():
                    break
                start = at
            elif type(act) is Call and act.model is not None:
                if not self._leads_up(act, act.model, item):
                    break
                start = at
            elif type(act) is Call and act.item == item and source is not None:  # a transform
                start = at
        return start

    def _leads_up(self, call: Call, model: Model, item: int) -> bool:
        """Whether it is a teacher's, a target network's or a frozen backbone's, or the like."""
        source, streak = call.source, call.streak
        if call.item != item and (source is None or source.is_over() or source is self._loader):
            return False
        if streak.reads_on or streak.count > self._most_lead_up(model, source):
            return False
        if call.training:
            return True
        if model.is_training() or model.module() is None:  # in eval mode just for this, or gone
            return False
        usual = model.helps or (model in self.earlier and self._is_frozen(model))
        return bool(usual or self.first_batch or model.trains_in is False)

    def _most_lead_up(self, model: Model, source: Pass | None) -> int:
        if self.first_batch and source is not None and self._is_frozen(model):
            return _TEACHERS_FIRST_LEAD_UP
        return max(model.helps, _LEAD_UP)

    def _start_of_input(self, place: int) -> int:
        """Where the fetches begin that came last before this place."""
        fetches = [at for at in range(place) if type(self.acts[at]) is Fetch]
        start = fetches.pop() if fetches else 0
        while fetches and fetches[-1] == start - 1:
            start = fetches.pop()
        return start

    # What is no batch.

    def _set_aside(self, count: int) -> None:
        acts, self.acts = self.acts[:count], self.acts[count:]
        self.in_doubt &= bool(self.acts)
        loaders = {each.source for each in acts if type(each) is Call and _has_own_loader(each)}
        if self.blind:
            passes = {each.source for each in acts if type(each) is Fetch}
            loaders |= {each for each in passes if each.items > 1 and each.is_spent()}
        for act in acts:
            if act.source is not None and (act.source in loaders or act.source is self._loader):
                self._extend("VALIDATION", act, act.source)
            elif isinstance(act, Fetch):
                if act.got and self._loader is not None and self._loader.is_over():
                    self.end_aside()
                if act.got and not self.aside and self._end_batch():
                    record_wait(self._steps, act)
            elif act.model is None or (self.aside and act.training and self._is_frozen(act.model)):
                self._latest = act if self.aside else None
            else:
                self._extend(INFERENCE if act.training else "VALIDATION", act, None)
            if type(act) is Call and act.source is not None and act.item > act.source.last_used:
                act.source.used, act.source.last_used = act.source.used + 1, act.item

    def _is_frozen(self, model: Model) -> bool:
        return not self._models.owners(model)

    def _extend(self, name: str, act: Act, loader: Pass | None) -> None:
        earlier = self._loader
        if name != self.aside or (earlier is not loader and earlier and earlier.is_over()):
            self.end_aside()
        if not self.aside:
            self.aside, self._evidence = name, Evidence()
            if self._end_batch() and not self._steps.program_records("VALIDATION"):
                self._steps.begin(name, act.start)
        self._latest, self._loader = act, loader or self._loader
        if type(act) is Call and act.model is not None:
            frozen = act.model.trains_in is None and self._is_frozen(act.model)
            self._evidence.add(act, frozen=frozen)

    def end_aside(self) -> None:
        name, latest, loader, steps = self.aside, self._latest, self._loader, self._steps
        self.aside = self._latest = self._loader = None
        if name is not None and name in steps:
            end = latest.end if latest else 0
            steps.end(name, OK, end)
            if loader is None or loader.is_glimpse():
                self._doubts.add_span(name, self._evidence, end)


def record_wait(steps: StepMachine, fetch: Fetch) -> None:
    if not steps.program_records("DATA"):
        steps.begin_fetch(since_ns=fetch.start)
        steps.end("DATA", OK, fetch.end)


def _may_train(act: Act) -> bool:
    if type(act) is not Call or act.model is None:
        return False
    return act.grad and (act.training or act.model.trains_in is not True)


def _has_own_loader(call: Call) -> bool:
    source = call.source
    if source is None or call.model is None:
        return False
    return call.streak.reads_on or (
        source.is_spent() and not (call.training and source.is_glimpse())
    )
