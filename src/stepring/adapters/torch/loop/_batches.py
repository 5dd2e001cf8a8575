"""Records a loop's batches and their forward passes, and says where one ends."""

from collections import deque
from typing import NamedTuple

from stepring.adapters.torch.loop._acts import Pass
from stepring.adapters.torch.loop._autograd import Autograd
from stepring.adapters.torch.loop._doubts import Doubts
from stepring.adapters.torch.loop._inputs import is_later_slice
from stepring.adapters.torch.loop._modules import Model, Models
from stepring.model import HOST_LOOP, NEW_TRAINING, OK, SKIPPED, UNUSED_FORWARD
from stepring.recording import StepMachine

# What follows a call is part of the forward pass only if it is too short to matter. A longer time
# may be a loss, but as well a fetch with no loader, or an environment's step.
_SHORT_NS = 1_000_000
_LONG_NS = 100_000_000  # between two calls, even if it is not the loop's habit
_HABIT = 2  # batches
_SETTLED = 4  # batches, by which each of a training's optimizers is taken to have stepped
_FEW_REPEATS = 2  # of a model's call that feed nothing, as when its own output is the target
_MOST_REPEATS = 1 << 16  # that are kept, since a backward pass may never come
_MOST_PASSES, _MOST_STEPS = 256, 16  # of a batch


class Repeat(NamedTuple):
    """A further call, with gradients, of one of the batch's models."""

    start: int
    node: int  # the number of autograd's next node
    returned: int  # the call before it


class Batches:
    def __init__(self, steps: StepMachine, models: Models, doubts: Doubts) -> None:
        self.count = 0
        self.last = 0  # when training was last seen at work
        self.returned = 0  # when its latest call did, if no other phase has come since
        self.passes = 0  # the open batch's backward passes and optimizers' steps
        self.fetched = False  # or tried to, since it began
        self.stepped: list[int] = []
        self.called: list[Model] = []  # with gradients
        self.repeats: deque[Repeat] = deque(maxlen=_MOST_REPEATS)
        self.source: Pass | None = None
        self.had_input = False  # a fetch came before it
        self.pauses = 0  # how many batches in a row had a long time after a call
        self.renewed = False  # the next batch is another training's
        self._steps, self._models, self._doubts = steps, models, doubts
        self._loader: Pass | None = None  # that fed the latest batch to have one
        self._in_step = False  # it gave just one item since the batch before
        self._splits = False  # the loop cuts what it fetches into several passes
        self._paused = False
        self._most_repeats = _FEW_REPEATS  # that were seen to be one batch's
        self._optimizers: set[int] = set()  # that have stepped in this training
        self._sole: list[int] | None = None  # the same, if that is just one
        self._began_at = 0  # this training's first batch

    def begin(self, since: int, source: Pass | None, model: Model | None) -> None:
        steps, age = self._steps, self.count - self._began_at
        renewed = self.renewed or (model is not None and model.trains_in is None)
        self.passes, self.stepped, self.called, self.returned = 0, [], [], 0
        self.repeats.clear()
        self.had_input = source is not None
        self.source = source if source is not None and source.in_step else None
        self.pauses = self.pauses + 1 if self._paused else 0
        self.fetched = self._paused = self.renewed = False
        steps.begin_batch(None, None, since)
        if renewed:
            self._began_at, self._optimizers, self._sole = self.count, set(), None
            self._loader, self._splits = None, False
        if source and (source.feeds or not source.is_over()):  # or it is the last evaluation's
            self._loader = source
        if (loader := self._loader) is not None:
            loader.batches += 1
            self._in_step = loader.in_step and loader.batch == self.count
        # A loop that makes a model or an optimizer at every turn is one training.
        if renewed and age >= _SETTLED:
            steps.mark(NEW_TRAINING, since)
        if not self.count and steps.recorder is not None and self._models.are_on_host():
            steps.mark(HOST_LOOP, since)
        self.count += 1

    def end(self, status: int | None = None) -> None:
        if not self._steps.in_batch:
            return
        if status is None:
            status = OK if self.passes else SKIPPED
        if status in (OK, SKIPPED):
            if self.returned:
                self.end_forward(0)
            self._steps.end_batch(status, self.last)
        else:
            self._steps.end_batch(status)
        self._doubts.add_batch(updated=bool(self.stepped))

    def lose_track(self) -> None:
        """A hook failed, so the next forward pass after a backward pass is another batch's."""
        self.passes, self.called, self.source = self.passes and _MOST_PASSES + 1, [], None

    # Forward passes.

    def call(self, start: int, since: int) -> None:
        """One of the batch's calls begins."""
        steps, gap = self._steps, start - self.returned if self.returned else 0
        self._paused |= gap > _SHORT_NS
        if gap > _LONG_NS:
            steps.end("FORWARD", OK, self.returned)
        self.returned = 0
        if steps.phase != "FORWARD":
            steps.begin_phase("FORWARD", since)

    def leave_out_unused(self, autograd: Autograd, outputs: object) -> None:
        """The batch began too soon if its first calls do not feed its first backward pass."""
        repeats = list(self.repeats)
        self.repeats.clear()
        if self.passes or len(repeats) <= self._most_repeats:
            return
        node = autograd.first_node(outputs, 0) or 0
        unused = [each for each in repeats if each.node <= node]
        if len(unused) <= _FEW_REPEATS or self._steps.recorder is None:
            self._most_repeats = len(repeats)
            return
        last, returned, called, start = self.last, self.returned, self.called, unused[-1].start
        self.last = self.returned = unused[-1].returned
        self.end(SKIPPED)
        self._steps.mark(UNUSED_FORWARD, self.last)
        self.begin(start, self.source, None)
        self.call(start, start)
        self.last, self.returned, self.called = last, returned, called

    def ends_at_returns(self) -> bool:
        """If long times follow calls, they are not to be seen live as FORWARD."""
        # A device's timer is Python, which must not run at a return.
        return self.pauses >= _HABIT and getattr(self._steps.recorder, "_timer", None) is None

    def end_forward(self, now: int) -> None:
        """Something else begins `now`, or with 0, has been going on."""
        if self.returned:
            long = now - self.returned > _SHORT_NS
            self._paused |= long
            self._steps.end("FORWARD", OK, self.returned if long or not now else now)
            self.returned = 0

    # Where a batch ends.

    def goes_on_with(self, models: list[Model], inputs: object) -> bool:
        """Whether a forward pass that follows a backward pass is still the same batch's."""
        if self.renewed or self.passes > _MOST_PASSES or len(self.stepped) > _MOST_STEPS:
            return False
        if self.stepped:
            return self.awaits_optimizer(*models)
        if self.fetched and self.called[:1] == models[:1]:
            return False
        owners = {self._models.owners(each) for each in self.called + models}
        if len(owners - {frozenset()}) > 1:  # models that train in turn, as in a GAN
            return True
        if not self.fetched:
            self._splits = self._has_one_fetch(inputs)
        return self._splits and not self.fetched

    def _has_one_fetch(self, inputs: object) -> bool:
        """Whether another pass can only be on more of the same item, as no other is in hand."""
        loader = self._loader
        if loader is None or loader.batches > loader.items:
            return False
        if self._in_step:
            return True
        # A loader that looks ahead fetches more for its first batch, and nothing for its last.
        if loader.batches == 1:
            return self._splits or is_later_slice(inputs)
        return self._splits and loader.exhausted

    def awaits_optimizer(self, *models: Model) -> bool:
        """Whether a model has had a forward pass, and no update yet."""
        owners = map(self._models.owners, (*self.called, *models))
        return any(each and each.isdisjoint(self.stepped) for each in owners)

    def is_complete(self) -> bool:
        """After a step: whether no other optimizer can be due."""
        if self.stepped == self._sole and len(self._models.optimizers) <= 1:
            return True
        stepped = set(self.stepped)
        self._optimizers |= stepped
        self._sole = list(stepped) if len(self._optimizers) == 1 else None
        if self.count - self._began_at > _SETTLED:
            return len(stepped) == len(self._optimizers) and (
                len(stepped) >= len(self._models.optimizers) or not self.awaits_optimizer()
            )
        return len(stepped) >= len(self._models.optimizers)
